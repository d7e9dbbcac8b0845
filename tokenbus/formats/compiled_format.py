"""The string matchers for a family's markers under one tokenizer, compiled once per model.

All markers here are encoded: see `Markers.encode_marker`.
"""

from tokenbus.formats.families import ModelFamily, ReasoningFormat, TaggedArguments, UnquotedKeyArguments
from tokenbus.formats.markers import Markers
from tokenbus.formats.string_matcher import StringMatcher


class CompiledFormat:
    """The matchers for reasoning, tool calls and Harmony messages that `OutputParser` uses for one model."""

    def __init__(
        self, family: ModelFamily | None, reasoning_format: ReasoningFormat | None, added_tokens: dict[int, str]
    ) -> None:
        markers = Markers(family, reasoning_format, added_tokens)
        reasoning_open = reasoning_format.open if reasoning_format else ""
        reasoning_close = reasoning_format.close if reasoning_format else ""
        self.markers = markers
        self.has_reasoning = reasoning_format is not None
        self.reasoning_open = markers.create_matcher(reasoning_open)
        self.reasoning_close = markers.create_matcher(reasoning_close)
        # True if reasoning is closed by ordinary text rather than by a marker token.
        self.has_text_reasoning_markers = (
            self.has_reasoning and markers.encode_sentinels(reasoning_close)[0] not in markers.token_ids_by_sentinel
        )
        self.harmony_markers = HarmonyMarkers(markers) if family and family.answer_open else None
        self.call_markers = CallMarkers(family, markers, reasoning_close) if family else None


class CallMarkers:
    """The markers and matchers of `family`'s tool calls. Those of an argument style exist only for that style."""

    def __init__(self, family: ModelFamily, markers: Markers, reasoning_close: str) -> None:
        style = family.arguments
        self.family = family
        self.markers = markers
        self.triggers = markers.create_matcher(family.trigger, family.optional_trigger)
        self.triggers_or_reasoning_close = markers.create_matcher(
            family.trigger, family.optional_trigger, reasoning_close
        )
        self.call_open = markers.encode_marker(family.call_open)
        self.before_name = markers.encode_marker(family.before_name)
        self.id_separator = markers.encode_marker(family.id_separator)
        self.after_name = markers.create_matcher(family.after_name)
        self.section_delimiters = markers.create_matcher(
            *family.section_open, family.call_open, *family.call_close, family.call_separator, *family.section_close
        )
        # A single bracket or comma is a delimiter between calls, but does not terminate one.
        call_terminators = [
            markers.encode_marker(literal)
            for literal in (*family.call_close, *family.section_close, family.call_open)
            if len(literal.strip()) > 1
        ]
        self.call_terminators = StringMatcher(call_terminators)
        key_open = markers.encode_marker(style.key_open) if isinstance(style, TaggedArguments) else ""
        name_terminators = {markers.encode_marker(family.after_name), key_open, "\n", "{", *call_terminators}
        self.name_terminators = StringMatcher(name_terminators - {""})
        self.json_delimiters = StringMatcher(['"', *"{}[]", *call_terminators])
        self.json_scalar_terminators = StringMatcher([*",}", *call_terminators])
        if isinstance(style, TaggedArguments):
            self.key_open = StringMatcher([key_open])
            self.key_close = markers.create_matcher(style.key_close[0], style.json_key_close or "")
            self.remaining_key_close_parts = [markers.create_matcher(literal) for literal in style.key_close[1:]]
            self.json_key_close = markers.encode_marker(style.json_key_close or "")
            self.padding = StringMatcher([style.padding] if style.padding else [])
            self.value_close = markers.encode_marker(style.value_close)
            # A model may omit the last value's closing tag, so the call's closing tag also terminates a value.
            closing_tags = (self.value_close, markers.encode_marker("".join(family.call_close)))
            self.value_terminators = StringMatcher(
                {padding + tag for tag in closing_tags for padding in ("", style.padding)}
            )
            self.after_value = StringMatcher([key_open, *call_terminators])
        if isinstance(style, UnquotedKeyArguments):
            self.quote = markers.encode_marker(style.quote)
            self.string_terminator = StringMatcher([self.quote])
            self.key_terminators = StringMatcher([self.quote, *":}", *call_terminators])
            self.scalar_terminators = StringMatcher([self.quote, *"{}[],", *call_terminators])


class HarmonyMarkers:
    """The markers and matchers that delimit the header and the body of a Harmony message."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.body_open = markers.encode_marker("<|message|>")
        self.channel_open = markers.encode_marker("<|channel|>")
        self.header_terminators = markers.create_matcher("<|message|>", "<|end|>")
        self.body_terminators = markers.create_matcher("<|end|>", "<|start|>", "<|channel|>", "<|call|>", "<|return|>")
