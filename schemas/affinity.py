"""Hashes an input so that all turns of a conversation reach the same workers, and hit their caches."""

from itertools import takewhile
from zlib import crc32

from tokenbus.schemas.request import RawPrompt, RequestInput
from tokenbus.schemas.stored.items import Message

_MAX_HASHED_LENGTH = 1000  # Characters or token ids per text.
_MAX_HASHED_ITEMS = 16


def compute_input_hash(request_input: RequestInput) -> int:
    """Return a 32-bit hash that is equal for all turns of a stored conversation, or of a resent history."""
    if isinstance(request_input, RawPrompt):
        text = str(request_input.prompt[:_MAX_HASHED_LENGTH])
    elif request_input.conversation_id:
        text = request_input.conversation_id[:_MAX_HASHED_LENGTH]
    else:
        # Different sessions of an agent share their first messages, so hash all that precede the first answer.
        leading_items = takewhile(
            lambda item: isinstance(item, Message) and item.role != "assistant",
            request_input.items[:_MAX_HASHED_ITEMS],
        )
        text = "".join([str(item.content)[-_MAX_HASHED_LENGTH:] for item in leading_items if isinstance(item, Message)])
    return crc32(text.encode())
