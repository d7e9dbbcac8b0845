"""Converts tool arguments in non-JSON formats to JSON incrementally. Incomplete input gives incomplete JSON."""

import msgspec

from tokenbus.formats.compiled_format import CallMarkers
from tokenbus.formats.scanner import ParseCoroutine, Scanner, TextCallback
from tokenbus.formats.type_coercion import coerce_to_json

# Maps a parameter's sorted types to the length above which its value can only be a string, and so can be streamed.
# Python's "None", which some models write, has the same length as "null".
_STREAMING_THRESHOLDS: dict[tuple[str, ...], int] = {("string",): 0, ("null", "string"): len("null")}


def parse_tagged_arguments(
    *, scanner: Scanner, call_markers: CallMarkers, parameter_types: dict[str, list[str]], on_json: TextCallback
) -> ParseCoroutine[bool]:
    """Stream `TaggedArguments` to `on_json` as a JSON object, and return whether they were complete."""
    separator = ""
    on_json("{")
    while True:
        yield from scanner.read_whitespace()
        if not (yield from scanner.consume_match(call_markers.key_open)):
            break
        key, key_close = yield from scanner.collect_until(call_markers.key_close)
        if key_close is None:
            return False
        for matcher in call_markers.remaining_key_close_parts:
            yield from scanner.read_whitespace()
            yield from scanner.consume_match(matcher)
        key = call_markers.markers.decode_sentinels(key.strip())
        allowed_types = parameter_types.get(key, [])
        if call_markers.json_key_close:
            # The tag says whether the value is a string, and overrides the schema.
            allowed_types = [] if key_close == call_markers.json_key_close else ["string"]
        on_json(f"{separator}{_encode_json_string(key)}:")
        separator = ","
        value_encoder = _ValueEncoder(call_markers, allowed_types, on_json)
        if not (yield from _read_raw_value(scanner, call_markers, value_encoder.append_text)):
            return False
        value_encoder.end_value()
    # More arguments may follow a truncation, or be in text that does not parse. The JSON then stays incomplete.
    has_ended_normally = scanner.is_exhausted and not scanner.is_truncated
    if not has_ended_normally and not (yield from scanner.peek_match(call_markers.call_terminators)):
        return False
    on_json("}")
    return True


def _read_raw_value(scanner: Scanner, call_markers: CallMarkers, on_text: TextCallback) -> ParseCoroutine[bool]:
    """Stream one tagged value to `on_text`, and return whether it was complete.

    These formats cannot escape their closing tag. So the tag ends the value only if another argument, the end of the
    call or the end of the output follows it.
    """
    yield from scanner.consume_match(call_markers.padding)
    while terminator := (yield from scanner.read_until(call_markers.value_terminators, on_text)):
        whitespace = yield from scanner.read_whitespace()
        next_marker = yield from scanner.peek_match(call_markers.after_value)
        if next_marker or scanner.is_exhausted or _ends_with_partial_marker(scanner, call_markers):
            if not terminator.endswith(call_markers.value_close):
                # The terminator is the call's closing tag, which the caller consumes.
                scanner.push_back_text(terminator.lstrip() + whitespace)
            return True
        on_text(terminator)
        scanner.push_back_text(whitespace)
    return False


def _ends_with_partial_marker(scanner: Scanner, call_markers: CallMarkers) -> bool:
    """Return whether the rest of the output is a prefix of a marker that may follow a value."""
    return scanner.has_ended and call_markers.after_value.has_partial_match_at(scanner.text, scanner.offset)


class _ValueEncoder:
    """Encodes one raw value as JSON. It is buffered until its type is known, so only strings are streamed."""

    def __init__(self, call_markers: CallMarkers, allowed_types: list[str], on_json: TextCallback) -> None:
        self._decode_sentinels = call_markers.markers.decode_sentinels
        self._allowed_types = allowed_types
        self._on_json = on_json
        self._buffered_chunks: list[str] = []
        self._is_streaming = False
        self._streaming_threshold = _STREAMING_THRESHOLDS.get(tuple(allowed_types))

    def append_text(self, text: str) -> None:
        self._buffered_chunks.append(self._decode_sentinels(text))
        if self._streaming_threshold is None:
            return
        text = "".join(self._buffered_chunks)
        if self._is_streaming or len(text) > self._streaming_threshold:
            # Only the first chunk keeps the opening quote. `end_value` writes the closing quote.
            start_offset = 1 if self._is_streaming else 0
            self._on_json(_encode_json_string(text)[start_offset:-1])
            self._buffered_chunks = []
            self._is_streaming = True

    def end_value(self) -> None:
        if self._is_streaming:
            self._on_json('"')
        else:
            self._on_json(coerce_to_json("".join(self._buffered_chunks), self._allowed_types))


def parse_unquoted_key_arguments(
    scanner: Scanner, call_markers: CallMarkers, on_json: TextCallback
) -> ParseCoroutine[bool]:
    """Stream `UnquotedKeyArguments` to `on_json` as a JSON object, and return whether they were complete."""
    decode_sentinels = call_markers.markers.decode_sentinels

    def write_string_content(text: str) -> None:
        on_json(_encode_json_string(decode_sentinels(text))[1:-1])

    open_brackets: list[str] = []
    expects_key = False
    while True:
        terminators = call_markers.key_terminators if expects_key else call_markers.scalar_terminators
        unquoted_text, delimiter = yield from scanner.collect_until(terminators)
        if delimiter is None or (delimiter not in "{}[],:" and delimiter != call_markers.quote):
            scanner.push_back_text(delimiter or "")
            return False
        unquoted_text = decode_sentinels(unquoted_text.strip())
        if unquoted_text:
            on_json(_encode_json_string(unquoted_text) if expects_key else coerce_to_json(unquoted_text, []))
        if delimiter == call_markers.quote:
            on_json('"')
            if not (yield from scanner.read_until(call_markers.string_terminator, write_string_content)):
                return False
            on_json('"')
            continue
        on_json(delimiter)
        if delimiter in "{[":
            open_brackets.append(delimiter)
        elif delimiter in "}]" and open_brackets:
            open_brackets.pop()
        if not open_brackets:
            return True
        expects_key = delimiter in "{," and open_brackets[-1] == "{"


def _encode_json_string(text: str) -> str:
    return msgspec.json.encode(text).decode()
