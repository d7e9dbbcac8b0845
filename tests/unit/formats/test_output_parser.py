"""Edge cases of model output parse to the same turn wherever the engine splits them."""

import pytest

from tests.support.parser_cases import PARSER_CASES, TOOLS
from tests.support.pipeline import load_template_pipeline
from tokenbus.formats.type_coercion import coerce_to_json


@pytest.mark.parametrize("case_name", sorted(PARSER_CASES, key=lambda case_name: PARSER_CASES[case_name].template))
def test_parser_returns_expected_turn_at_every_chunk_boundary(case_name):
    case = PARSER_CASES[case_name]
    pipeline = load_template_pipeline(case.template)
    ids = pipeline.model.encode(case.output)
    for offset in range(len(ids)):
        choice = pipeline.parse_output(
            [ids[:offset], ids[offset:]],
            finish_reason="length" if case.is_truncated else "stop",
            tools=TOOLS,
            **case.fields,
        )
        message = choice["message"]
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        turn = message.get("reasoning_content") or "", message["content"] or "", calls, choice["finish_reason"]
        assert turn == case.expected_turn


@pytest.mark.parametrize("raw_value", [f"[{'9' * 400}+1j]", "[...]", "{[]: 1}", "[" * 5000], ids=range(4))
def test_coerce_to_json_returns_string_when_value_is_not_a_python_literal(raw_value):
    assert coerce_to_json(raw_value, ["array"]) == f'"{raw_value}"'
