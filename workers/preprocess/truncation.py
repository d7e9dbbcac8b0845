"""Implements `truncation: "auto"`: drops as few of the oldest items as the token limit requires."""

from bisect import bisect_left
from collections.abc import Callable

from tokenbus.schemas.stored.items import Message, PromptItem, ToolCallItem, ToolResultItem, is_system_message


def truncate_items(items: list[PromptItem], is_within_limit: Callable[[list[PromptItem]], bool]) -> list[PromptItem]:
    """Return the longest truncation of `items` that satisfies `is_within_limit`, or the shortest if none does.

    System and developer messages, the last turn, and the user message that precedes the remaining items are kept.
    """
    user_indexes = [index for index, item in enumerate(items) if isinstance(item, Message) and item.role == "user"]

    def drop_items_before(start_index: int) -> list[PromptItem]:
        last_user_index = max((index for index in user_indexes if index <= start_index), default=0)
        retained_items = [
            item
            for index, item in enumerate(items[:start_index])
            if index == last_user_index or is_system_message(item)
        ]
        return retained_items + items[start_index:]

    start_indexes = _find_start_indexes(items)
    if not start_indexes:
        return items
    candidate_index = bisect_left(start_indexes, True, key=lambda index: is_within_limit(drop_items_before(index)))
    return drop_items_before(start_indexes[min(candidate_index, len(start_indexes) - 1)])


def _find_start_indexes(items: list[PromptItem]) -> list[int]:
    """Return the indexes of user messages and of items after a tool result, except between a call and its result."""
    start_indexes = []
    answered_call_ids = {item.call_id for item in items if isinstance(item, ToolResultItem)}
    pending_call_ids: set[str] = set()
    for index, item in enumerate(items):
        is_user_message = isinstance(item, Message) and item.role == "user"
        follows_tool_result = index > 0 and isinstance(items[index - 1], ToolResultItem)
        if not pending_call_ids and (is_user_message or follows_tool_result):
            start_indexes.append(index)
        if isinstance(item, ToolCallItem) and item.call_id in answered_call_ids:
            pending_call_ids.add(item.call_id)
        elif isinstance(item, ToolResultItem):
            pending_call_ids.discard(item.call_id)
    return start_indexes
