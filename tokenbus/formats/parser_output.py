"""Filters the parser's results: trims whitespace around markers, and drops calls that the request does not allow."""

import logging
from typing import Protocol

from tokenbus.formats.markers import Markers
from tokenbus.schemas.bus_messages import ParserConfig
from tokenbus.schemas.stored.journals import PartKind

log = logging.getLogger(__name__)


class PartSink(Protocol):
    """Receives the filtered output. The text of a part of type "call" is its arguments."""

    def write_text(self, part_type: PartKind, text: str) -> None: ...
    def start_call(self, name: str) -> None: ...
    def end_part(self) -> None: ...


class ParserOutput:
    def __init__(self, sink: PartSink, markers: Markers, parser_config: ParserConfig) -> None:
        self.in_reasoning = parser_config.start_state == "reasoning"
        self._sink = sink
        self._decode_sentinels = markers.decode_sentinels
        self._parser_config = parser_config
        # True while only whitespace has followed the last marker.
        self._is_after_marker = parser_config.start_state in ("reasoning", "answer")
        self._pending_whitespace: list[str] = []  # Discarded if a marker follows.
        self._has_text_since_marker = False
        self._allowed_call_count = 0
        self._is_call_allowed = False  # Applies to the current call.

    def record_marker(self, in_reasoning: bool = False) -> None:
        """Record a marker, after which text is reasoning if `in_reasoning` is set.

        Newlines next to a marker belong to the format and are dropped, as is text between markers that is all
        whitespace.
        """
        self.in_reasoning = in_reasoning
        self._is_after_marker = True
        self._pending_whitespace = []
        self._has_text_since_marker = False

    def start_message(self, in_reasoning: bool) -> None:
        """Start a Harmony message. Consecutive messages of the same type become paragraphs of one part."""
        if in_reasoning == self.in_reasoning and self._has_text_since_marker:
            self._pending_whitespace = ["\n\n"]
        else:
            self.record_marker(in_reasoning)

    def write_text(self, text: str) -> None:
        """Write `text` as reasoning or answer text. Trailing newlines are buffered if a marker may follow."""
        if self._is_after_marker:
            self._pending_whitespace.append(text)
            if not text.strip():
                return
            text = "".join(self._pending_whitespace).lstrip("\n")
            self._is_after_marker = False
            self._pending_whitespace = []
        marker_may_follow = self.in_reasoning or self._parser_config.parameter_types is not None
        content = text.rstrip("\n") if marker_may_follow else text
        if content:
            self._write_to_sink("".join(self._pending_whitespace) + content if self._pending_whitespace else content)
            self._pending_whitespace = []
        if len(content) < len(text):
            self._pending_whitespace.append(text[len(content) :])

    def flush_whitespace(self) -> None:
        """Write the buffered whitespace at the end of the output, unless it directly follows a marker."""
        if self._pending_whitespace and not self._is_after_marker:
            self._write_to_sink("".join(self._pending_whitespace))

    def start_call(self, name: str) -> None:
        """Start a call of the tool `name`, or drop the call if the request does not allow it."""
        self.record_marker()
        # The grammar already enforces `tool_choice` and `parallel_tool_calls`, but an engine may ignore the grammar.
        allowed_tools = self._parser_config.allowed_tools
        is_tool_allowed = allowed_tools is None or name in allowed_tools
        is_within_call_limit = self._parser_config.parallel_tool_calls or self._allowed_call_count == 0
        self._is_call_allowed = is_tool_allowed and is_within_call_limit
        if self._is_call_allowed:
            self._allowed_call_count += 1
            self._sink.start_call(name)
        else:
            violated_parameter = "parallel_tool_calls" if is_tool_allowed else "tool_choice"
            log.warning("dropped a tool call that violates %s: the engine ignored the constraint", violated_parameter)

    def write_arguments(self, text: str) -> None:
        if self._is_call_allowed:
            self._sink.write_text("call", self._decode_sentinels(text))

    def end_call(self) -> None:
        if self._is_call_allowed:
            self._sink.end_part()

    def _write_to_sink(self, text: str) -> None:
        self._has_text_since_marker = True
        self._sink.write_text("reasoning" if self.in_reasoning else "text", self._decode_sentinels(text))
