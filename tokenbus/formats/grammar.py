"""Builds the grammar of an assistant turn in a family's format: optional reasoning, then an answer or tool calls."""

from dataclasses import dataclass

from tokenbus.formats.argument_grammar import build_arguments_grammar
from tokenbus.formats.families import JsonEnvelope, ModelFamily, ReasoningFormat
from tokenbus.formats.json_schema import Schema
from tokenbus.formats.markers import Markers
from tokenbus.formats.schema_budget import SchemaBudget
from tokenbus.formats.schema_subset import SchemaReducer, reduce_schema
from tokenbus.formats.structural_tags import (
    OPTIONAL_WHITESPACE,
    Node,
    make_any_text,
    make_choice,
    make_const_string,
    make_json_schema,
    make_literal,
    make_optional,
    make_regex,
    make_repetition,
    make_sequence,
    make_text_until,
)
from tokenbus.schemas.bus_messages import StartState

_CALL_ID_PATTERNS = {"counted": "[0-9]{1,6}", "nine_characters": "[A-Za-z0-9]{9}"}
_NAME_PLACEHOLDER = "\0"
_ID_PLACEHOLDER = "\1"
_ELEMENTS_PER_CALL = 10  # The budget's charge for the nodes around a call's arguments.


@dataclass(frozen=True)
class TurnGrammar:
    family: ModelFamily | None
    reasoning_format: ReasoningFormat | None
    markers: Markers

    def build_turn(
        self, start_state: StartState, tools: dict[str, Schema], must_call: bool, parallel: bool, answer: Schema | None
    ) -> Node:
        """Return the grammar of the output after a prompt that ends in `start_state`.

        `tools` has the parameter schema of each callable tool. `must_call` requires a call, and `parallel` allows
        several. `answer` is the schema of a JSON answer, or None for free text. Raise SchemaError if the schemas
        exceed a limit.
        """
        family = self.family
        budget = SchemaBudget()
        reasoning = self._build_reasoning(start_state)
        answer_open = family.answer_open if family else ""
        whitespace = make_sequence() if answer_open else OPTIONAL_WHITESPACE
        alternatives = []
        if answer is not None and not must_call:
            if tools and family and not family.trigger and isinstance(family.arguments, JsonEnvelope):
                answer_or_call = _build_answer_or_envelope(
                    answer, tools=tools, arguments_key=family.arguments.arguments_key, budget=budget
                )
                return make_sequence(reasoning, whitespace, answer_or_call)
            answer_node = make_json_schema(reduce_schema(answer, root=answer, budget=budget))
            if not tools and (self.reasoning_format is None or start_state == "answer"):
                return answer_node
            alternatives.append(make_sequence(make_literal(self.markers, answer_open), answer_node))
        if family is None or not tools:
            return make_sequence(reasoning, whitespace, *alternatives)
        section_prefix = "".join(family.section_open) + family.call_open
        calls = self._build_calls(family, tools, allows_parallel_calls=parallel, budget=budget)
        if must_call or answer is not None:
            alternatives.append(make_sequence(make_literal(self.markers, section_prefix), calls))
            return make_sequence(reasoning, whitespace, make_choice(*alternatives))
        return make_sequence(reasoning, self._build_text_or_calls(family, section_prefix, calls))

    def _build_reasoning(self, start_state: StartState) -> Node:
        if self.reasoning_format is None or start_state not in ("open", "reasoning"):
            return make_sequence()
        text_and_close = make_text_until(self.markers, self.reasoning_format.close)
        if start_state == "reasoning":
            return text_and_close
        reasoning_open = make_literal(self.markers, self.reasoning_format.open)
        return make_optional(OPTIONAL_WHITESPACE, reasoning_open, text_and_close)

    def _build_text_or_calls(self, family: ModelFamily, section_prefix: str, calls: Node) -> Node:
        """Return the grammar of free text or of `section_prefix` and `calls`, with text first if `family` allows it."""
        markers = self.markers
        trigger = family.trigger
        if family.answer_open and self.reasoning_format:
            # Harmony: an optional commentary message, then the final message or a call.
            preamble = make_optional(
                make_literal(markers, "<|channel|>commentary<|message|>"),
                make_text_until(markers, self.reasoning_format.close),
            )
            answer_text = make_any_text("<|end|>", "<|start|>", "<|channel|>")
            answer = make_sequence(make_literal(markers, family.answer_open), answer_text)
            section = make_sequence(make_literal(markers, section_prefix), calls)
            return make_sequence(preamble, make_choice(answer, section))
        if not trigger:
            # Calls have no marker, so the first character distinguishes an answer from a call.
            answer = make_sequence(make_regex("[^{ \\n<]"), make_any_text(family.optional_trigger))
            section = make_sequence(make_optional(make_literal(markers, family.optional_trigger)), calls)
            return make_sequence(OPTIONAL_WHITESPACE, make_choice(answer, section))
        reasoning_open = self.reasoning_format.open.strip() if self.reasoning_format else ""
        text_and_trigger = make_text_until(markers, trigger, reasoning_open)
        prefix_after_trigger = make_literal(markers, section_prefix.removeprefix(trigger))
        text_and_section = make_sequence(text_and_trigger, prefix_after_trigger, calls)
        return make_choice(make_any_text(trigger, reasoning_open), text_and_section)

    def _build_calls(
        self, family: ModelFamily, tools: dict[str, Schema], *, allows_parallel_calls: bool, budget: SchemaBudget
    ) -> Node:
        """Return the grammar of a section of calls, starting after the first call's `family.call_open`."""
        call = make_choice(*(self._build_call(family, name, parameters, budget) for name, parameters in tools.items()))
        nodes = [call]
        if allows_parallel_calls and not family.single_call_only:
            nodes.append(make_repetition(make_literal(self.markers, family.call_separator + family.call_open), call))
        return make_sequence(*nodes, make_literal(self.markers, "".join(family.section_close)))

    def _build_call(self, family: ModelFamily, name: str, parameters: Schema, budget: SchemaBudget) -> Node:
        """Return the grammar of a call of the tool `name`, starting after `family.call_open`."""
        budget.charge_elements(_ELEMENTS_PER_CALL)
        markers = self.markers
        call_prefix = family.format_call_prefix(_NAME_PLACEHOLDER, _ID_PLACEHOLDER)
        before_name, after_name = call_prefix.split(_NAME_PLACEHOLDER)
        before_id, id_placeholder, after_id = after_name.partition(_ID_PLACEHOLDER)
        return make_sequence(
            make_literal(markers, before_name),
            make_const_string(name),
            make_literal(markers, before_id),
            make_regex(_CALL_ID_PATTERNS[family.id_style]) if id_placeholder else make_sequence(),
            make_literal(markers, after_id),
            build_arguments_grammar(family, markers, parameters, budget),
            make_literal(markers, family.call_suffix),
        )


def _build_answer_or_envelope(
    answer_schema: Schema, *, tools: dict[str, Schema], arguments_key: str, budget: SchemaBudget
) -> Node:
    """Return one JSON Schema node for a JSON answer or a call without a marker, because both have the same prefix."""
    reducer = SchemaReducer(budget)
    alternatives = [reducer.reduce_schema(answer_schema, root=answer_schema)]
    for name, parameters in tools.items():
        budget.charge_elements(_ELEMENTS_PER_CALL)
        arguments_schema = {"type": "object"} | reducer.reduce_schema(parameters, root=parameters)
        envelope_schema = {
            "type": "object",
            "properties": {"name": {"const": name}, arguments_key: arguments_schema},
            "required": ["name", arguments_key],
            "additionalProperties": False,
        }
        alternatives.append(envelope_schema)
    return make_json_schema(reducer.attach_definitions({"anyOf": alternatives}))
