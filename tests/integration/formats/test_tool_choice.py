"""tool_choice and output formats become constraints. tool_choice never changes the prompt."""

import json

import grpc
import openai
import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.support.api_variants import STREAMING_VARIANTS
from tests.support.messages import make_named_tool_choice
from tests.support.model_output import format_hermes_call
from tests.support.parser_cases import FIND_OAK_CALL, PING_CALL, TOOLS, TWO_CALLS_OUTPUT
from tests.support.script import Fail, Latch
from tests.support.turns import for_each_api, send_turn
from tokenbus.engine.constraints import convert_to_lark

COUNT_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
COUNT_RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "count", "schema": COUNT_SCHEMA}}
SAVE_CALL = ("save", '{"text": "a"}')
REASONING_PREFIX = "<think>\nHm.\n</think>\n\n"


def make_allowed_tools_choice(name):
    return {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [make_named_tool_choice(name)]}}


def filter_by_grammar(engine, *outputs):
    """Return the `outputs` that the grammar of the last request to `engine` accepts."""
    lark_grammar = convert_to_lark(json.loads(engine.last_request.sampling.structural_tag)["format"])
    tokenizer = LLTokenizer(engine.model.tokenizer_json, eos_token=engine.model.eos_id)
    initial_matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark_grammar), log_level=0)
    accepted_outputs = []
    for output in outputs:
        matcher = initial_matcher.deep_copy()
        if matcher.consume_tokens(engine.model.encode(output)) and matcher.is_accepting():
            accepted_outputs.append(output)
    return accepted_outputs


@for_each_api
def test_tool_choice_auto_is_unconstrained_and_none_only_bans_call_marker(turn, engine):
    turn(engine)
    turn(engine, tool_choice="none")
    auto_request, none_request = engine.requests
    assert auto_request.sampling.WhichOneof("constraint") is none_request.sampling.WhichOneof("constraint") is None
    assert dict(auto_request.sampling.logit_bias) == {}
    assert dict(none_request.sampling.logit_bias) == {engine.model.get_token_id("<tool_call>"): -100}
    assert auto_request.prompt_ids == none_request.prompt_ids


@for_each_api
@pytest.mark.parametrize(
    ("fields", "expected_outputs"),
    [
        ({"tool_choice": make_named_tool_choice("ping")}, [format_hermes_call(*PING_CALL)]),
        (
            {"tool_choice": "required"},
            [
                format_hermes_call(*PING_CALL),
                format_hermes_call(*FIND_OAK_CALL),
                format_hermes_call(*SAVE_CALL),
                TWO_CALLS_OUTPUT,
            ],
        ),
        (
            {"tool_choice": make_allowed_tools_choice("find")},
            ["A joke.", '{"n": 1}', format_hermes_call(*FIND_OAK_CALL), TWO_CALLS_OUTPUT],
        ),
        ({"tool_choice": make_allowed_tools_choice("save")}, ["A joke.", '{"n": 1}', format_hermes_call(*SAVE_CALL)]),
        (
            {"parallel_tool_calls": False},
            [
                "A joke.",
                '{"n": 1}',
                format_hermes_call(*PING_CALL),
                format_hermes_call(*FIND_OAK_CALL),
                format_hermes_call(*SAVE_CALL),
            ],
        ),
        (
            {"response_format": COUNT_RESPONSE_FORMAT, "tool_choice": make_allowed_tools_choice("ping")},
            ['{"n": 1}', format_hermes_call(*PING_CALL)],
        ),
        ({"response_format": {"type": "json_object"}, "tool_choice": "none"}, ['{"n": 1}']),
    ],
)
def test_tool_choice_changes_grammar_but_not_prompt(turn, engine, fields, expected_outputs):
    outputs = [
        "A joke.",
        '{"n": 1}',
        format_hermes_call(*PING_CALL),
        format_hermes_call(*FIND_OAK_CALL),
        format_hermes_call(*SAVE_CALL),
        TWO_CALLS_OUTPUT,
    ]
    turn(engine, **fields | {"tool_choice": "auto", "parallel_tool_calls": True})
    turn(engine, **fields)
    assert engine.requests[0].prompt_ids == engine.last_request.prompt_ids
    assert filter_by_grammar(engine, *outputs) == expected_outputs
    outputs_with_reasoning = [REASONING_PREFIX + output for output in outputs]
    expected_with_reasoning = [REASONING_PREFIX + output for output in expected_outputs]
    assert filter_by_grammar(engine, *outputs_with_reasoning) == expected_with_reasoning


@for_each_api
def test_grammar_enforces_schema_only_for_strict_tool(turn, engine):
    find_tool, save_tool = TOOLS[1:3]
    turn(engine, tools=[find_tool | {"function": find_tool["function"] | {"strict": True}}, save_tool])
    find_call = format_hermes_call("find", "{}")
    save_call = format_hermes_call("save", "{}")
    assert filter_by_grammar(engine, find_call, save_call) == [save_call]


def test_tool_call_is_dropped_when_not_in_allowed_tools(turn, engine):
    engine.set_response(f"{format_hermes_call(*SAVE_CALL)}\n{format_hermes_call(*FIND_OAK_CALL)}")
    assert turn(engine, tool_choice=make_allowed_tools_choice("find")) == ("", "", [FIND_OAK_CALL], "tool_calls")


def test_schema_rejected_by_engine_returns_400_with_reason(turn, engine):
    engine.set_response([Fail(grpc.StatusCode.INVALID_ARGUMENT, "uniqueItems is not supported")])
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        turn(engine, response_format=COUNT_RESPONSE_FORMAT)
    assert len(engine.requests) == 1


def test_constrained_request_is_retried_when_no_output_was_sent(turn, engine):
    engine.set_response([Fail(grpc.StatusCode.UNAVAILABLE, times=1), format_hermes_call(*FIND_OAK_CALL)])
    assert turn(engine, tool_choice="required").calls == [FIND_OAK_CALL]


@pytest.mark.parametrize("api_variant", STREAMING_VARIANTS, ids=str)
def test_constrained_stream_ends_with_error_when_engine_fails_after_output(api_variant, client, engine):
    latch = Latch()
    engine.set_response(['{"n": ', latch, Fail(grpc.StatusCode.UNAVAILABLE, times=1), "1}"])
    stream = send_turn(api_variant, client, engine, response_format=COUNT_RESPONSE_FORMAT)
    while not api_variant.get_content_delta(next(stream)):
        pass
    latch.release()
    with pytest.raises(openai.APIError, match="engine"):
        list(stream)
    assert len(engine.requests) == 1
