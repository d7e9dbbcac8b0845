"""Splits a model's output into reasoning, text and tool calls. The result does not depend on the chunking."""

from tokenbus.formats.compiled_format import CallMarkers, CompiledFormat
from tokenbus.formats.harmony_parser import parse_harmony_messages
from tokenbus.formats.json_scanner import OPEN_BRACE
from tokenbus.formats.parser_output import ParserOutput, PartSink
from tokenbus.formats.scanner import ParseCoroutine, Scanner
from tokenbus.formats.string_matcher import EMPTY_MATCHER
from tokenbus.formats.tool_call_parser import ToolCallParser
from tokenbus.schemas.bus_messages import ParserConfig


class OutputParser:
    """Parses one model call's output incrementally, and writes the parts to `sink`."""

    def __init__(self, compiled_format: CompiledFormat, parser_config: ParserConfig, sink: PartSink) -> None:
        self.output = ParserOutput(sink, compiled_format.markers, parser_config)
        self._scanner = Scanner()
        turn_parser = _TurnParser(
            compiled_format=compiled_format, parser_config=parser_config, scanner=self._scanner, output=self.output
        )
        self._coroutine = turn_parser.parse_turn()

    def feed_text(self, text: str) -> None:
        """Parse the next chunk, in which marker tokens are sentinels."""
        self._scanner.append_text(text)
        next(self._coroutine, None)

    def end_input(self, is_truncated: bool) -> None:
        """Parse the buffered text. `is_truncated` says that the output ended at the token limit."""
        self._scanner.has_ended = True
        self._scanner.is_truncated = is_truncated
        next(self._coroutine, None)
        self.output.flush_whitespace()


class _TurnParser:
    """The coroutines that `OutputParser` drives."""

    def __init__(
        self, *, compiled_format: CompiledFormat, parser_config: ParserConfig, scanner: Scanner, output: ParserOutput
    ) -> None:
        self._compiled_format = compiled_format
        self._parser_config = parser_config
        self._scanner = scanner
        self._output = output
        # None if tool call parsing is disabled.
        self._call_markers = compiled_format.call_markers if parser_config.parameter_types is not None else None

    def parse_turn(self) -> ParseCoroutine[None]:
        compiled_format = self._compiled_format
        start_state = self._parser_config.start_state
        if compiled_format.harmony_markers:
            yield from parse_harmony_messages(
                scanner=self._scanner,
                harmony=compiled_format.harmony_markers,
                output=self._output,
                starts_in_answer=start_state == "continuation",
                parses_calls=self._call_markers is not None,
            )
            return
        if compiled_format.has_reasoning and start_state in ("open", "reasoning"):
            yield from self._parse_reasoning()
        if self._call_markers:
            yield from self._parse_text_and_calls(self._call_markers)
        yield from self._scanner.read_until(EMPTY_MATCHER, self._output.write_text)

    def _parse_reasoning(self) -> ParseCoroutine[None]:
        """Parse the reasoning at the start of the output, if any. Reasoning markers after that are ordinary text."""
        scanner = self._scanner
        output = self._output
        reasoning_close = self._compiled_format.reasoning_close
        whitespace = yield from scanner.read_whitespace()
        if (yield from scanner.consume_match(self._compiled_format.reasoning_open)):
            output.record_marker(in_reasoning=True)
        else:
            scanner.push_back_text(whitespace)
        if not output.in_reasoning:
            return
        terminators = self._call_markers.triggers_or_reasoning_close if self._call_markers else reasoning_close
        terminator = yield from scanner.read_until(terminators, output.write_text)
        if terminator and not reasoning_close.match(terminator):
            # The terminator is a call trigger. If the closing marker follows, the call is part of the reasoning.
            # Otherwise the model omitted the closing marker, and the call is real.
            text_after_trigger, closing_marker = yield from scanner.collect_until(reasoning_close)
            if closing_marker or scanner.is_truncated:
                output.write_text(terminator + text_after_trigger)
                terminator = closing_marker
            else:
                scanner.push_back_text(terminator + text_after_trigger)
        if terminator:
            output.record_marker()

    def _parse_text_and_calls(self, call_markers: CallMarkers) -> ParseCoroutine[None]:
        scanner = self._scanner
        output = self._output
        is_json_output = self._parser_config.is_json_output
        is_markerless = not call_markers.family.trigger
        call_parser = ToolCallParser(
            scanner=scanner,
            call_markers=call_markers,
            output=output,
            parameter_types=self._parser_config.parameter_types or {},
        )
        # A call without a marker, or one that replaces a JSON answer, is recognized only at the start of the answer.
        if is_json_output or is_markerless:
            whitespace = yield from scanner.read_whitespace()
            leading_trigger = yield from scanner.consume_match(call_markers.triggers)
            if leading_trigger or (is_markerless and (yield from scanner.peek_match(OPEN_BRACE))):
                yield from call_parser.parse_section(leading_trigger)
            else:
                output.write_text(whitespace)
        if is_json_output:
            return
        while trigger := (yield from scanner.read_until(call_markers.triggers, output.write_text)):
            yield from call_parser.parse_section(trigger)
