"""Invalid model output never completes, and engines receive only constraints that they can enforce."""

import json

import anthropic
import grpc
import openai
import pytest

from tests.support.messages import DEFAULT_MESSAGES, make_function_tool
from tests.support.model_output import format_tool_call
from tests.support.script import Fail, Finish
from tests.support.turns import for_each_api

PROPERTIES = {"ids": {"type": "array", "uniqueItems": True, "items": {"type": "integer", "multipleOf": 2}}}
SCHEMA = {"type": "object", "properties": PROPERTIES}
SPECULATIVE_DECODING_ERROR = (
    "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding."
)


def make_response_format(is_strict):
    return {"type": "json_schema", "json_schema": {"name": "ids", "schema": SCHEMA, "strict": is_strict}}


def make_strict_tool(properties):
    tool = make_function_tool("find", properties)
    return tool | {"function": tool["function"] | {"strict": True}}


def test_answer_that_violates_strict_schema_fails(turn, engine):
    engine.set_response('{"ids": [2, 2]}')
    with pytest.raises(openai.APIError, match=r"\$\.ids.* violates `uniqueItems`"):
        turn(engine, response_format=make_response_format(is_strict=True))
    assert len(engine.requests) == 1
    assert turn(engine, response_format=make_response_format(is_strict=False)).finish_reason == "stop"


def test_messages_output_format_is_strict(client, engine):
    engine.set_response('{"ids": [3]}')
    base_url = str(client.base_url).removesuffix("v1/")
    with (
        anthropic.Anthropic(base_url=base_url, api_key="unused", max_retries=0) as messages_client,
        pytest.raises(anthropic.UnprocessableEntityError, match="`multipleOf`"),
    ):
        output_config = {"format": {"type": "json_schema", "schema": SCHEMA}}
        messages_client.messages.create(
            model=engine.name, max_tokens=99, messages=DEFAULT_MESSAGES, output_config=output_config
        )


@for_each_api
def test_truncated_answer_is_not_validated(turn, engine):
    engine.set_response(['{"ids": [2', Finish("length")])
    assert turn(engine, response_format=make_response_format(is_strict=True)).finish_reason == "length"


def test_only_call_that_violates_strict_schema_fails(turn, engine):
    fields = {"tools": [make_strict_tool(PROPERTIES)], "response_format": make_response_format(is_strict=True)}
    engine.set_response(format_tool_call("find", ids=[2]))
    assert turn(engine, **fields).finish_reason == "tool_calls"
    engine.set_response(format_tool_call("find", ids=[3]))
    with pytest.raises(openai.APIError, match="violates `multipleOf`"):
        turn(engine, **fields)


@for_each_api
def test_strict_tool_with_unsupported_keyword_returns_400(turn, engine):
    with pytest.raises(openai.BadRequestError, match="`unevaluatedItems` is not supported"):
        turn(engine, tools=[make_strict_tool({"ids": {"unevaluatedItems": False}})])


def test_custom_tool_call_that_violates_grammar_is_never_done(client, engine):
    input_format = {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"}
    custom_tool = {"type": "custom", "name": "dial", "format": input_format}
    tools = [{"type": "namespace", "name": "phone", "description": "", "tools": [custom_tool]}]
    engine.set_response(format_tool_call("dial", input="123"))
    assert client.responses.create(model=engine.name, input="Hi", tools=tools).output[-1].input == "123"
    assert engine.model.decode(engine.last_request.prompt_ids).count("[0-9]+") == 1
    engine.set_response(format_tool_call("dial", input="12a"))
    event_types = []
    with pytest.raises(openai.APIError, match="violates the tool's grammar"):
        for event in client.responses.create(model=engine.name, input="Hi", tools=tools, stream=True):
            event_types.append(event.type)
    assert "response.output_item.done" not in event_types


@for_each_api
@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [], "response_format": make_response_format(is_strict=False)},
        {"tools": [make_function_tool("find", PROPERTIES)], "tool_choice": "required"},
    ],
)
def test_constraint_is_structural_tag_without_unsupported_keywords(turn, stack, fields):
    engine = next(engine for engine in stack.engines if engine.name == "qwen3_coder")  # It has no reasoning.
    turn(engine, **fields)
    structural_tag = engine.last_request.sampling.structural_tag
    assert json.dumps({"type": "array", "items": {"type": "integer"}}, separators=(",", ":")) in structural_tag


def test_tool_choice_none_is_retried_without_bias_when_engine_rejects_it(turn, engine):
    engine.set_response([Fail(grpc.StatusCode.INVALID_ARGUMENT, SPECULATIVE_DECODING_ERROR, times=1), "Hello."])
    assert turn(engine, tool_choice="none").content == "Hello."
    assert [len(request.sampling.logit_bias) for request in engine.requests] == [1, 0]


def test_rejected_bias_of_client_returns_400(client, engine):
    engine.set_response([Fail(grpc.StatusCode.INVALID_ARGUMENT, SPECULATIVE_DECODING_ERROR, times=1), "Hello."])
    fields = {"tools": [make_function_tool("find", {})], "tool_choice": "none", "logit_bias": {"5": 1}}
    with pytest.raises(openai.BadRequestError, match="logit_bias"):
        client.chat.completions.create(model=engine.name, messages=DEFAULT_MESSAGES, **fields)


@for_each_api
def test_token_id_outside_vocabulary_returns_502(turn, engine):
    engine.set_response(["Hello", [10**6]])
    with pytest.raises(openai.InternalServerError, match="token id 1000000"):
        turn(engine)
