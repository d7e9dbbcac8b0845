"""Lists the subjects of a JetStream stream, however many there are."""

from functools import partial
from typing import Any

import msgspec
from nats.js.errors import APIError

from tokenbus.bus.connection import JETSTREAM_TIMEOUT_S, Connection
from tokenbus.storage.jetstream import call_with_retry

# Pages are addressed by offset, so they overlap in case subjects are deleted between two requests.
_PAGE_OVERLAP_FRACTION = 0.05
_LISTING_TIMEOUT_S = 5 * JETSTREAM_TIMEOUT_S  # The broker sorts all matching subjects for each page.


async def count_messages_by_subject(connection: Connection, stream_name: str, subject_filter: str) -> dict[str, int]:
    """Return the number of messages of each subject that matches `subject_filter`. The stream must exist."""

    async def fetch_page(offset: int) -> dict[str, Any]:
        """nats-py's `stream_info` has no offset, and so returns only the first 100,000 subjects."""
        request = msgspec.json.encode({"subjects_filter": subject_filter, "offset": offset})
        reply = await connection.nats.request(f"$JS.API.STREAM.INFO.{stream_name}", request, timeout=_LISTING_TIMEOUT_S)
        page: dict[str, Any] = msgspec.json.decode(reply.data)
        if "error" in page:
            APIError.from_error(page["error"])  # Raises the matching subclass.
        return page

    counts: dict[str, int] = {}
    offset = 0
    while True:
        page = await call_with_retry(partial(fetch_page, offset))
        subjects = page["state"].get("subjects") or {}
        counts |= subjects
        if not subjects or offset + len(subjects) >= page.get("total", 0):
            return counts
        offset += len(subjects) - int(len(subjects) * _PAGE_OVERLAP_FRACTION)
