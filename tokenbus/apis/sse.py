"""The wire format of server-sent events. No other module builds or parses it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

DONE_DATA = b"[DONE]"
DONE_EVENT = b"data: [DONE]\n\n"
KEEP_ALIVE_COMMENT = b": keep-alive\n\n"

_EVENT_PATTERN = re.compile(rb"^(?:event: (.*)\n)?data: (.*)\n\n", re.MULTILINE)
# The first match is the event's own field: only fields that hold no client text precede it.
_SEQUENCE_NUMBER_PATTERN = re.compile(rb'(?<="sequence_number":)\d+')


def format_event(data: bytes, name: bytes = b"") -> bytes:
    """Encode an event with `data`, which must not contain a line break, and an optional `name`.

    If `data` has `%` placeholders, the result is a template for such events.
    """
    return b"event: %b\ndata: %b\n\n" % (name, data) if name else b"data: %b\n\n" % data


class Event(NamedTuple):
    data: bytes
    name: bytes

    @property
    def sequence_number(self) -> int | None:
        """The `sequence_number` of a Responses event, or None for `[DONE]`."""
        match = _SEQUENCE_NUMBER_PATTERN.search(self.data)
        return int(match[0]) if match else None

    def replace_sequence_number(self, sequence_number: int) -> Event:
        return self._replace(data=_SEQUENCE_NUMBER_PATTERN.sub(b"%d" % sequence_number, self.data, count=1))

    def encode(self) -> bytes:
        return format_event(self.data, self.name)


def parse_events(stream: bytes) -> Iterator[Event]:
    """Split the output of `format_event` calls into events. Comments are skipped."""
    return (Event(match[2], match[1] or b"") for match in _EVENT_PATTERN.finditer(stream))
