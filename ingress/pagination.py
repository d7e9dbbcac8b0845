"""Cursor pagination, as the OpenAI and Anthropic SDKs use it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Literal

from fastapi import Depends, Query, Request

from tokenbus.schemas.errors import MAX_QUOTED_LENGTH, make_bad_request_error, quote_text
from tokenbus.schemas.ids import is_ordered_id

type Order = Literal["asc", "desc"]
type Limit = Annotated[int, Query(ge=1, le=100)]

# SDKs and proxies send these, and they neither filter nor paginate.
_IGNORED_PARAMETERS = frozenset({"api-version", "beta", "include", "include[]"})


async def _reject_unused_parameters(request: Request) -> None:
    """Raise a 400 for a query parameter that the route does not declare, or a repeated one that is not an array."""
    declared_names = [field.alias for field in request.scope["route"].dependant.query_params]
    for name in request.query_params:
        if name in _IGNORED_PARAMETERS:
            continue
        if name not in declared_names:
            message = (
                f"The query parameter {quote_text(name)} is not supported. Supported: {', '.join(declared_names)}."
            )
            raise make_bad_request_error(message, name[:MAX_QUOTED_LENGTH], "unsupported_parameter")
        if not name.endswith("[]") and len(request.query_params.getlist(name)) > 1:
            raise make_bad_request_error(f"The query parameter `{name}` is repeated.", name, "invalid_value")


# For every list route. If a filter were ignored, a client that deletes each listed entry would delete all of them.
LIST_ROUTE_DEPENDENCIES = (Depends(_reject_unused_parameters),)


def reject_combined_parameters(**values: object) -> None:
    """Raise a 400 if more than one of the query parameters in `values` is set."""
    names = [name for name, value in values.items() if value is not None]
    if len(names) > 1:
        raise make_bad_request_error(f"`{names[0]}` and `{names[1]}` cannot be combined.", names[1], "invalid_value")


def select_cursor(**cursors: str | None) -> str | None:
    """Return the one of `cursors` that is set, if any. Raise a 400 if several are, or if it is not an ordered id."""
    reject_combined_parameters(**cursors)
    for name, cursor in cursors.items():
        if cursor is not None:
            if not is_ordered_id(cursor):
                raise make_bad_request_error(f"`{name}` is not a valid cursor for this list.", name, "invalid_value")
            return cursor
    return None


def paginate_items(
    entries: Sequence[Mapping[str, object]], *, limit: int, after: str | None, order: Order = "asc"
) -> dict[str, object]:
    """Return the page of `entries`, which are oldest first, that follows the entry whose id is `after`."""
    entries = entries if order == "asc" else entries[::-1]
    first_index_by_id = {entry["id"]: index for index, entry in reversed(list(enumerate(entries)))}
    if after is not None and after not in first_index_by_id:
        raise make_bad_request_error(f"No list item has the id {quote_text(after)}.", "after")
    start = 0 if after is None else first_index_by_id[after] + 1
    end = start + limit
    # Client-supplied ids may repeat. Extend a page that ends on a duplicate, whose cursor would point backward.
    while end < len(entries) and first_index_by_id[entries[end - 1]["id"]] != end - 1:
        end += 1
    return make_list_object(entries[start:end], has_more=end < len(entries))


def paginate_in_either_direction(
    entries: Sequence[Mapping[str, object]], *, limit: int, after_id: str | None, before_id: str | None
) -> dict[str, object]:
    """Return the page of `entries` that follows `after_id` or precedes `before_id`. Their ids must be unique."""
    reject_combined_parameters(after_id=after_id, before_id=before_id)
    ids = [entry["id"] for entry in entries]
    for name, cursor in (("after_id", after_id), ("before_id", before_id)):
        if cursor is not None and cursor not in ids:
            raise make_bad_request_error(f"No list item has the id {quote_text(cursor)}.", name)
    if before_id is None:
        return paginate_items(entries, limit=limit, after=after_id)
    preceding_entries = entries[: ids.index(before_id)]
    return make_list_object(preceding_entries[-limit:], has_more=len(preceding_entries) > limit)


def make_list_object(entries: Sequence[Mapping[str, object]], has_more: bool) -> dict[str, object]:
    first_id = entries[0]["id"] if entries else ""
    last_id = entries[-1]["id"] if entries else ""
    return {"object": "list", "data": entries, "first_id": first_id, "last_id": last_id, "has_more": has_more}


async def paginate_ids(
    ids: list[str],
    load_entry: Callable[[str], Awaitable[Mapping[str, object] | None]],
    *,
    limit: int,
    cursor: str | None,
    is_backward: bool,
    order: Order,
) -> dict[str, object]:
    """Return one page of the entries for `ids`, which must sort by creation time.

    Only the page's entries are loaded, and `load_entry` returns None to skip one. The page follows `cursor`, or
    precedes it if `is_backward`. `cursor` may be the id of a deleted entry.
    """
    is_scan_ascending = order == "asc"
    if is_backward:  # Scan backward from the cursor, then reverse the page.
        is_scan_ascending = not is_scan_ascending
    ids = sorted(ids, reverse=not is_scan_ascending)
    if cursor is not None:
        ids = [entry_id for entry_id in ids if (entry_id > cursor if is_scan_ascending else entry_id < cursor)]
    entries: list[Mapping[str, object]] = []
    for entry_id in ids:
        if entry := await load_entry(entry_id):
            entries.append(entry)
            if len(entries) > limit:
                break
    page = entries[:limit]
    if is_backward:
        page.reverse()
    return make_list_object(page, has_more=len(entries) > limit)
