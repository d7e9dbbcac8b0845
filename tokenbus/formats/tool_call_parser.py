"""Parses a section of consecutive tool calls, in any family's format."""

import re

import msgspec

from tokenbus.formats.argument_parser import parse_tagged_arguments, parse_unquoted_key_arguments
from tokenbus.formats.compiled_format import CallMarkers
from tokenbus.formats.families import JsonEnvelope, TaggedArguments, UnquotedKeyArguments
from tokenbus.formats.json_scanner import OPEN_BRACE, QUOTE, read_json_text, scan_json_value
from tokenbus.formats.parser_output import ParserOutput
from tokenbus.formats.scanner import ParseCoroutine, Scanner
from tokenbus.formats.string_matcher import StringMatcher

# Surrogates are excluded because they are sentinels, which stand for marker tokens (see markers.py).
_TOOL_NAME_PATTERN = re.compile(r'[^\s<>"{}\ud800-\udfff]{1,256}')
_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_ENVELOPE_KEYS = ('"name"', '"type"', '"id"', *_ARGUMENT_KEYS)
_COLON = StringMatcher(":")
_COMMA = StringMatcher(",")
_CLOSE_BRACE = StringMatcher("}")


class ToolCallParser:
    def __init__(
        self,
        *,
        scanner: Scanner,
        call_markers: CallMarkers,
        output: ParserOutput,
        parameter_types: dict[str, dict[str, list[str]]],
    ) -> None:
        self._scanner = scanner
        self._call_markers = call_markers
        self._output = output
        self._parameter_types_by_tool = parameter_types
        # The input consumed since the last call. It is written as text if it does not parse as a call.
        self._fallback_chunks: list[str] = []

    def parse_section(self, trigger: str) -> ParseCoroutine[None]:
        """Parse the calls after `trigger`, the already consumed marker that opens the section, or "" if it has none.

        Input that does not parse as a call is written as text, including its markers.
        """
        scanner = self._scanner
        call_markers = self._call_markers
        self._fallback_chunks = [trigger]
        delimiter = trigger
        has_parsed_call = False
        while True:
            if call_markers.call_open:
                is_call_start = delimiter == call_markers.call_open
            else:
                is_call_start = bool((yield from scanner.peek_match(OPEN_BRACE)))
            if is_call_start:
                if isinstance(call_markers.family.arguments, JsonEnvelope):
                    is_call = yield from self._parse_envelope(has_trigger=bool(trigger))
                else:
                    is_call = yield from self._parse_name_and_arguments()
                if not is_call:
                    break
                has_parsed_call = True
                self._fallback_chunks = []
            whitespace = yield from scanner.read_whitespace()
            delimiter = yield from scanner.consume_match(call_markers.section_delimiters)
            self._fallback_chunks += (whitespace, delimiter)
            if not delimiter and (call_markers.call_open or not (yield from scanner.peek_match(OPEN_BRACE))):
                if has_parsed_call:
                    self._fallback_chunks = [whitespace]
                break
        # The start of a call that the token limit truncated is dropped. The finish reason reports the truncation.
        is_truncated_call = trigger != "" and scanner.is_truncated and scanner.is_exhausted
        if not is_truncated_call:
            self._output.write_text("".join(self._fallback_chunks))

    def _parse_name_and_arguments(self) -> ParseCoroutine[bool]:
        """Parse a call whose tool name precedes its arguments. Return False if there is no valid name."""
        scanner = self._scanner
        call_markers = self._call_markers
        output = self._output
        whitespace = yield from scanner.read_whitespace()
        header, terminator = yield from scanner.collect_until(call_markers.name_terminators)
        self._fallback_chunks += (whitespace, header)
        scanner.push_back_text(terminator or "")
        name = header.removeprefix(call_markers.before_name)
        if call_markers.id_separator:
            name = name.rpartition(call_markers.id_separator)[0] or name
        name = name.strip()
        if terminator is None or not _TOOL_NAME_PATTERN.fullmatch(name):
            return False
        output.start_call(name)
        yield from scanner.read_whitespace()
        yield from scanner.consume_match(call_markers.after_name)
        yield from scanner.read_whitespace()
        style = call_markers.family.arguments
        if isinstance(style, TaggedArguments):
            is_complete = yield from parse_tagged_arguments(
                scanner=scanner,
                call_markers=call_markers,
                parameter_types=self._parameter_types_by_tool.get(name, {}),
                on_json=output.write_arguments,
            )
        elif isinstance(style, UnquotedKeyArguments) and (yield from scanner.peek_match(OPEN_BRACE)):
            is_complete = yield from parse_unquoted_key_arguments(scanner, call_markers, output.write_arguments)
        else:
            is_complete = yield from self._parse_json_arguments()
        self._end_call(is_complete)
        return True

    def _parse_json_arguments(self) -> ParseCoroutine[bool]:
        """Write the current call's JSON arguments, and return whether they were complete."""
        scanner = self._scanner
        if (yield from scanner.peek_match(OPEN_BRACE)):
            return (yield from scan_json_value(scanner, self._call_markers, self._output.write_arguments))
        arguments, terminator = yield from scanner.collect_until(self._call_markers.call_terminators)
        scanner.push_back_text(terminator or "")
        is_complete = not scanner.is_truncated
        self._output.write_arguments(_normalize_arguments(arguments) if is_complete else arguments)
        return is_complete

    def _parse_envelope(self, has_trigger: bool) -> ParseCoroutine[bool]:
        """Parse a `JsonEnvelope` call, whose keys may be in any order. Return False if the object is not a call.

        Unless `has_trigger` is set, only the name of a declared tool distinguishes a call from a JSON answer.
        """
        scanner = self._scanner
        output = self._output
        name = ""
        buffered_arguments = ""  # Arguments cannot be streamed if they precede the name or are not an object.
        has_streamed_arguments = False
        has_unparsed_member = False  # It may hold the arguments.
        delimiter = yield from self._consume_delimiter(OPEN_BRACE)
        first_member_index = len(self._fallback_chunks)
        while delimiter:
            yield from self._skip_whitespace()
            if not (yield from scanner.peek_match(QUOTE)):
                break
            key = yield from self._read_json_value()
            may_be_call = name != "" or has_trigger or key in _ENVELOPE_KEYS
            if not may_be_call or not (yield from self._consume_delimiter(_COLON)):
                break
            yield from self._skip_whitespace()
            if key in _ARGUMENT_KEYS:
                if name and not has_streamed_arguments and (yield from scanner.peek_match(OPEN_BRACE)):
                    has_streamed_arguments = True
                    if not (yield from scan_json_value(scanner, self._call_markers, output.write_arguments)):
                        break
                    output.end_call()
                else:
                    buffered_arguments = yield from self._read_json_value()
                    has_unparsed_member |= not buffered_arguments.strip()
            elif key == '"name"' and not name:
                name_json = yield from self._read_json_value()
                name = name_json.removeprefix('"').removesuffix('"')
                if not name_json.endswith('"') or not _TOOL_NAME_PATTERN.fullmatch(name):
                    return False
                if not has_trigger and name not in self._parameter_types_by_tool:
                    return False
                output.start_call(name)
            else:
                has_unparsed_member |= key not in _ENVELOPE_KEYS
                yield from self._read_json_value()
            delimiter = yield from self._consume_delimiter(_COMMA)
        is_complete = bool((yield from self._consume_delimiter(_CLOSE_BRACE)))
        if not name:
            return False
        if not has_streamed_arguments:
            if is_complete or not scanner.is_truncated:
                if buffered_arguments.strip() or (is_complete and not has_unparsed_member):
                    buffered_arguments = _normalize_arguments(buffered_arguments)
                else:
                    # `{}` would run the tool with its defaults. Without its opening brace, the text is never valid.
                    buffered_arguments = "".join(self._fallback_chunks[first_member_index:])
            output.write_arguments(buffered_arguments)
        self._end_call(is_complete)
        return True

    def _end_call(self, is_complete: bool) -> None:
        """End the call. An incomplete call at the end of the output stays open, so the sink can mark it truncated."""
        if is_complete or not self._scanner.is_exhausted:
            self._output.end_call()

    # The methods below also append the input that they consume to `_fallback_chunks`.

    def _skip_whitespace(self) -> ParseCoroutine[None]:
        whitespace = yield from self._scanner.read_whitespace()
        self._fallback_chunks.append(whitespace)

    def _consume_delimiter(self, matcher: StringMatcher) -> ParseCoroutine[str]:
        yield from self._skip_whitespace()
        delimiter = yield from self._scanner.consume_match(matcher)
        self._fallback_chunks.append(delimiter)
        return delimiter

    def _read_json_value(self) -> ParseCoroutine[str]:
        json_text = yield from read_json_text(self._scanner, self._call_markers)
        self._fallback_chunks.append(json_text)
        return json_text


def _normalize_arguments(arguments: str) -> str:
    """Return `{}` if `arguments` is empty or null, its content if it is a JSON string, and else its stripped text."""
    arguments = arguments.strip()
    try:
        return msgspec.json.decode(arguments or "null", type=str | None) or "{}"
    except msgspec.DecodeError, UnicodeEncodeError:
        return arguments
