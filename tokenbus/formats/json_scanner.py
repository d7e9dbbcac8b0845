"""Finds the end of a streamed JSON value, and forwards its text unchanged."""

from tokenbus.formats.compiled_format import CallMarkers
from tokenbus.formats.scanner import ParseCoroutine, Scanner, TextCallback
from tokenbus.formats.string_matcher import StringMatcher

OPEN_BRACE = StringMatcher("{")
QUOTE = StringMatcher('"')
_OPENING_DELIMITERS = StringMatcher('{["')
_QUOTE_OR_ESCAPE = StringMatcher(['"', '\\"', "\\\\"])


def scan_json_value(scanner: Scanner, call_markers: CallMarkers, on_text: TextCallback) -> ParseCoroutine[bool]:
    """Stream one JSON value to `on_text`, and return whether it was complete.

    A call terminator inside a string is data. Elsewhere it ends a malformed value, and is not consumed.
    """
    if not (yield from scanner.peek_match(_OPENING_DELIMITERS)):
        delimiter = yield from scanner.read_until(call_markers.json_scalar_terminators, on_text)
        scanner.push_back_text(delimiter or "")
        return delimiter is not None
    depth = 0
    while delimiter := (yield from scanner.read_until(call_markers.json_delimiters, on_text)):
        if delimiter not in '"{}[]':
            scanner.push_back_text(delimiter)
            break
        on_text(delimiter)
        if delimiter == '"':
            while (delimiter := (yield from scanner.read_until(_QUOTE_OR_ESCAPE, on_text))) != '"':
                if delimiter is None:
                    return False
                on_text(delimiter)
            on_text(delimiter)
        else:
            depth += 1 if delimiter in "{[" else -1
        if depth == 0:
            return True
    return False


def read_json_text(scanner: Scanner, call_markers: CallMarkers) -> ParseCoroutine[str]:
    """Consume one JSON value and return its text, which may be incomplete."""
    chunks: list[str] = []
    yield from scan_json_value(scanner, call_markers, chunks.append)
    return "".join(chunks)
