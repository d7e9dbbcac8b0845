"""Anthropic's Messages API."""

import functools
import json

import anthropic
import grpc
import pytest
from anthropic.types import ModelInfo

from tests.support.api_variants import CHAT_PATH, MESSAGES_PATH
from tests.support.messages import ADAPTIVE_THINKING, ANTHROPIC_FIND_TOOL, FIND_TOOL, USER_MESSAGES
from tests.support.model_output import format_find_call
from tests.support.raw_http import parse_sse_events
from tests.support.response_parsing import assert_anthropic_error, parse_message, parse_message_events
from tests.support.script import Fail, Finish, Pause, RepeatForever

HARMONY_CALL_TEMPLATE = "<|channel|>commentary to=functions.find<|message|>{}<|call|>"


@pytest.fixture
def post_message(post):
    return functools.partial(post, MESSAGES_PATH, messages=USER_MESSAGES, max_tokens=500)


@pytest.fixture
def create_message(post_message, stream):
    return lambda **fields: parse_message(post_message(stream=stream, **fields))


def test_sdk_round_trips_thinking_text_and_tool_use(stack, engine):
    engine.set_response("<think>PONDER</think>Looking." + format_find_call())
    fields = {"model": engine.name, "max_tokens": 500, "tools": [ANTHROPIC_FIND_TOOL], "thinking": ADAPTIVE_THINKING}
    with stack.anthropic.messages.stream(messages=USER_MESSAGES, **fields) as events:
        thinking_block, text_block, tool_use = content = events.get_final_message().content
    assert thinking_block.thinking == "PONDER"
    assert text_block.text == "Looking."
    assert tool_use.name == "find"
    assert tool_use.input == {"q": "oak"}
    assert thinking_block.signature
    result_message = {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": tool_use.id, "content": "RESULT"}],
    }
    second_message = stack.anthropic.messages.create(
        messages=[*USER_MESSAGES, {"role": "assistant", "content": content}, result_message], **fields
    )
    assert second_message.content[2].id != tool_use.id
    assert all(engine.last_request.prompt.count(text) == 1 for text in ("PONDER", "Looking.", '{"q": "oak"}', "RESULT"))


@pytest.mark.parametrize("thinking", [None, {"type": "disabled"}])
def test_thinking_block_is_absent_unless_thinking_is_enabled(create_message, engine, thinking):
    engine.set_response("<think>hm</think>Yes")
    assert [block.type for block in create_message(thinking=thinking).content] == ["text"]


def test_omitted_thinking_is_restored_to_prompt_from_signature(create_message, engine):
    engine.set_response("<think>PONDER</think>" + format_find_call())
    fields = {"tools": [ANTHROPIC_FIND_TOOL], "thinking": ADAPTIVE_THINKING | {"display": "omitted"}}
    thinking_block, tool_use = create_message(**fields).content
    assert thinking_block.thinking == ""
    assistant_message = {"role": "assistant", "content": [thinking_block.model_dump(), tool_use.model_dump()]}
    create_message(
        messages=[
            *USER_MESSAGES,
            assistant_message,
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": tool_use.id}]},
        ],
        **fields,
    )
    assert "PONDER" in engine.last_request.prompt


@pytest.mark.parametrize(
    ("tool_choice", "chat_tool_choice"),
    [
        ({"type": "auto"}, "auto"),
        ({"type": "any"}, "required"),
        ({"type": "none"}, "none"),
        ({"type": "tool", "name": "find"}, {"type": "function", "function": {"name": "find"}}),
    ],
)
def test_tool_choice_produces_same_engine_request_as_chat(post_message, post, engine, tool_choice, chat_tool_choice):
    post_message(tools=[ANTHROPIC_FIND_TOOL], tool_choice=tool_choice, thinking=ADAPTIVE_THINKING)
    post(CHAT_PATH, messages=USER_MESSAGES, max_tokens=500, tools=[FIND_TOOL], tool_choice=chat_tool_choice)
    messages_request, chat_request = engine.requests
    assert (messages_request.prompt, messages_request.sampling) == (chat_request.prompt, chat_request.sampling)


@pytest.mark.parametrize(
    "preceding_blocks", [[], [{"type": "thinking", "thinking": "hm"}]], ids=["alone", "after-thinking"]
)
def test_final_assistant_message_is_continued_as_prefill(create_message, engine, preceding_blocks):
    engine.set_response(" blue.")
    message = create_message(
        messages=[
            *USER_MESSAGES,
            {"role": "assistant", "content": [*preceding_blocks, {"type": "text", "text": "It is"}]},
        ]
    )
    assert engine.last_request.prompt.endswith("It is")
    assert engine.last_request.prompt.count("assistant") == 1
    assert message.content[0].text == " blue."


@pytest.mark.parametrize(
    ("model_output", "stop_reason", "stop_sequence"),
    [
        ("Done.", "end_turn", None),
        (["go HA", "LT on"], "stop_sequence", "HALT"),
        (["go HA", Finish("length")], "max_tokens", None),
        (format_find_call(), "tool_use", None),
        (format_find_call() + "then HALT", "tool_use", None),
        ([format_find_call(), Finish("length")], "tool_use", None),
        ([format_find_call().partition("ak")[0], Finish("length")], "max_tokens", None),
        (["Calling.", Finish("tool_calls")], "tool_use", None),
    ],
)
def test_stop_reason_and_stop_sequence_match_model_output(
    create_message, engine, model_output, stop_reason, stop_sequence
):
    engine.set_response(model_output)
    message = create_message(tools=[ANTHROPIC_FIND_TOOL], stop_sequences=["HALT"])
    assert (message.stop_reason, message.stop_sequence) == (stop_reason, stop_sequence)
    if stop_sequence:
        assert message.content[0].text == "go "


def test_truncated_call_is_omitted_from_body(post_message, engine):
    engine.set_response([format_find_call().partition("ak")[0], Finish("length")])
    assert parse_message(post_message(tools=[ANTHROPIC_FIND_TOOL])).content == []


@pytest.mark.parametrize(("completion_count", "error_code"), [(0, "no_completion"), (2, "several_completions")])
def test_messages_returns_500_unless_engine_sends_one_completion(post_message, engine, completion_count, error_code):
    engine.set_response(["Hi", Finish("stop", completions=completion_count)])
    error = assert_anthropic_error(post_message(), 500)
    assert (error.type, error.details["error_code"]) == ("api_error", error_code)


@pytest.mark.parametrize("arguments", ["birch trees", "[1]"])
def test_call_is_not_runnable_when_arguments_are_not_object(create_message, engines, arguments):
    engines["gptoss"].set_response(HARMONY_CALL_TEMPLATE.format(arguments))
    message = create_message(model="gptoss", tools=[ANTHROPIC_FIND_TOOL])
    (block,) = message.content
    assert (block.type, message.stop_reason) == ("text", "schema_enforcement_failed")
    assert arguments in block.text


def test_call_is_not_runnable_when_arguments_are_invalid_json(stack, engines):
    engines["gptoss"].set_response(HARMONY_CALL_TEMPLATE.format('{"q": "oak", }'))
    fields = {"model": "gptoss", "max_tokens": 500, "tools": [ANTHROPIC_FIND_TOOL], "messages": USER_MESSAGES}
    assert [block.type for block in stack.anthropic.messages.create(**fields).content] == ["text"]
    event_types = []
    with pytest.raises(anthropic.APIError, match="not a JSON object"):
        for event in stack.anthropic.messages.create(stream=True, **fields):
            event_types.append(event.type)
    assert "content_block_stop" not in event_types


def test_stop_reason_distinguishes_full_context_from_output_limit(create_message, engines):
    engines["short"].set_response([RepeatForever(interval_s=0)])
    assert create_message(model="short").stop_reason == "model_context_window_exceeded"
    assert create_message(model="short", max_tokens=3).stop_reason == "max_tokens"


def test_tool_arguments_are_parsed_with_surrounding_whitespace(create_message, engines):
    engines["gptoss"].set_response(HARMONY_CALL_TEMPLATE.format('\n {\n"q": "oak"}\n'))
    assert create_message(model="gptoss", tools=[ANTHROPIC_FIND_TOOL]).content[0].input == {"q": "oak"}


def test_usage_separates_cached_tokens_in_first_event_and_body(post_message, engine):
    engine.cached_tokens = 4
    first_event_usage = parse_message_events(post_message(stream=True))[0].message.usage
    body_usage = parse_message(post_message()).usage
    for usage in first_event_usage, body_usage:
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(engine.last_request.prompt_ids) - 4, 4)
    assert body_usage.output_tokens == len(engine.last_request.output_ids)


def test_count_tokens_matches_usage_without_engine_request(stack, post_message, engine):
    fields = {"model": engine.name, "messages": USER_MESSAGES, "system": "Be brief.", "tools": [ANTHROPIC_FIND_TOOL]}
    token_count = stack.anthropic.messages.count_tokens(**fields)
    assert not engine.requests
    assert token_count.input_tokens == parse_message(post_message(**fields)).usage.input_tokens


def test_mid_conversation_system_message_keeps_position(post_message, engine):
    roles_by_text = {"ONE": "user", "TWO": "assistant", "Answer in French.": "system", "THREE": "user"}
    parse_message(post_message(messages=[{"role": role, "content": text} for text, role in roles_by_text.items()]))
    assert sorted(roles_by_text, key=engine.last_request.prompt.index) == list(roles_by_text)


def test_billing_header_line_does_not_change_prompt(post_message, engine):
    for number in (1, 2):
        texts = [f"x-anthropic-billing-header: cch=0000{number};", "Be brief."]
        post_message(system=[{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts])
    first_request, second_request = engine.requests
    assert first_request.prompt_ids == second_request.prompt_ids
    assert "Be brief." in first_request.prompt


def test_errors_use_anthropic_format(post_message, stack):
    assert assert_anthropic_error(post_message(model="none"), 404).type == "not_found_error"
    assert assert_anthropic_error(post_message(messages=[]), 400).type == "invalid_request_error"
    thread_error = assert_anthropic_error(post_message(thread={"type": "create"}), 400)
    assert thread_error.details["error_code"] == "thread_unsupported_request"
    tool_error = assert_anthropic_error(post_message(tools=[{"type": "web_search_20250305"}]), 400)
    assert "function tools" in tool_error.message
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > \d+ maximum"):
        stack.anthropic.messages.create(model="short", max_tokens=5, messages=USER_MESSAGES * 100)


def test_stream_ends_with_error_event_when_engine_fails(post_message, engine):
    engine.set_response(["Hi", Pause(0.2), Fail(grpc.StatusCode.INVALID_ARGUMENT)])
    name, data = parse_sse_events(post_message(stream=True))[-1]
    assert (name, json.loads(data)["error"]["type"]) == ("error", "invalid_request_error")


def test_model_routes_use_anthropic_format_for_anthropic_client(stack, engine):
    assert {model.id for model in stack.anthropic.models.list()} == stack.list_models()
    model_json = stack.anthropic.models.with_raw_response.retrieve(engine.name).http_response.text
    assert ModelInfo.model_validate_json(model_json, strict=True).max_input_tokens == engine.context_length
    with pytest.raises(anthropic.NotFoundError) as exception_info:
        stack.anthropic.models.retrieve("none")
    assert exception_info.value.body["error"]["type"] == "not_found_error"
