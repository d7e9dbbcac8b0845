"""The Responses API: input, tools, events, listing, counting and truncation."""

import functools
import itertools
import json

import grpc
import pytest
from openai.types.responses import ResponseItemList

from tests.support.api_variants import RESPONSES_PATH
from tests.support.messages import FIND_SCHEMA, FIND_TOOL, USER_MESSAGES
from tests.support.model_output import format_find_call
from tests.support.raw_http import assert_error_response
from tests.support.recorded_request import SAMPLED_LOGPROB
from tests.support.response_parsing import parse_response, parse_response_events, parse_strict_json
from tests.support.script import Fail, Pause
from tests.support.stack_options import SHORT_CONTEXT_LENGTH

HOSTED_TOOL_TYPES = [
    *("web_search", "web_search_preview", "web_search_2025_08_26", "file_search", "computer", "computer_use_preview"),
    *("code_interpreter", "image_generation", "local_shell", "custom_tool"),
]
FIND_RESULT_ITEM = {"type": "function_call_output", "call_id": "c1", "output": "RESULT"}
FIND_CALL_ITEM = {"type": "function_call", "call_id": "c1", "name": "find", "arguments": "{}"}


@pytest.fixture
def post_response(post):
    return functools.partial(post, RESPONSES_PATH, input="Hi")


def get_collapsed_event_types(events):
    """Return the types of `events` without the "response." prefix and without consecutive duplicates."""
    return [type_name.removeprefix("response.") for type_name, _ in itertools.groupby(event.type for event in events)]


@pytest.mark.parametrize(
    "invalid_input", [7, True, USER_MESSAGES[0], ["Hi"], None, [{"type": "unknown_type"}]], ids=str
)
def test_input_is_rejected_unless_string_or_list_of_known_items(post_response, invalid_input):
    assert assert_error_response(post_response(input=invalid_input), 400)["param"].startswith("input")


def test_nulls_unknown_keys_and_untyped_items_do_not_change_prompt(post_response, engine):
    items = [*USER_MESSAGES, FIND_CALL_ITEM, FIND_RESULT_ITEM]
    parse_response(post_response(input=items))
    expected_prompt = engine.last_request.prompt
    null_fields = dict.fromkeys(["tools", "tool_choice", "text", "reasoning", "background"])
    parse_response(
        post_response(
            input=[item | {"type": None, "status": None, "async_": 1} for item in items], unknown_field=1, **null_fields
        )
    )
    assert engine.last_request.prompt == expected_prompt


def test_function_tool_variants_produce_same_prompt(post_response, engine):
    tool_variants = [
        {"type": "function", **FIND_TOOL},
        {"type": "function", "function": FIND_TOOL},
        FIND_TOOL,
        {"type": "namespace", **FIND_TOOL},
    ]
    for tool in tool_variants:
        assert parse_response(post_response(tools=[tool])).tools[0].name == "find"
    (prompt,) = {request.prompt for request in engine.requests}
    assert "Finds." in prompt


def test_named_tool_choice_is_accepted_flat_or_nested(post_response, engine):
    engine.set_response(format_find_call())
    for choice in ({"name": "find"}, {"function": {"name": "find"}}):
        response = parse_response(post_response(tools=[FIND_TOOL], tool_choice={"type": "function", **choice}))
        assert response.tool_choice.name == "find"
    (grammar,) = {request.sampling.structural_tag for request in engine.requests}
    assert "find" in grammar


def test_empty_tool_list_equals_omitted_tools(post_response, engine):
    post_response()
    post_response(tools=[], tool_choice="auto")
    omitted_request, empty_request = engine.requests
    assert (omitted_request.prompt, omitted_request.sampling) == (empty_request.prompt, empty_request.sampling)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"tools": [{"type": "function"}]}, "`tools[0].name` is required"),
        ({"tools": ["find"]}, "Expected `object`"),
        ({"tools": [FIND_TOOL | {"parameters": 3}]}, "find"),
        ({"tools": [{"type": "unknown_type"}]}, "Supported types: function"),
        ({"tools": [FIND_TOOL], "tool_choice": "maybe"}, "maybe"),
        ({"tools": [FIND_TOOL], "tool_choice": {"type": "function"}}, "`tool_choice.name` is required"),
        ({"tools": [FIND_TOOL], "tool_choice": {"type": "function", "name": "unknown_tool"}}, "not among the tools"),
    ],
)
def test_invalid_tool_or_tool_choice_is_rejected_with_reason(post_response, fields, expected_message):
    assert expected_message in assert_error_response(post_response(**fields), 400)["message"]


def test_hosted_tool_is_rejected_by_name(post_response):
    for type_name in HOSTED_TOOL_TYPES:
        message = assert_error_response(post_response(tools=[FIND_TOOL, {"type": type_name}]), 400)["message"]
        assert repr(type_name) in message
        assert "function tools" in message


@pytest.mark.parametrize(
    ("summary", "part_event", "text_event"),
    [(None, "content_part", "reasoning_text"), ("auto", "reasoning_summary_part", "reasoning_summary_text")],
)
def test_stream_emits_all_events_for_reasoning_text_and_tool_call(
    post_response, engine, summary, part_event, text_event
):
    engine.set_response("<think>ok</think>Looking." + format_find_call())
    events = parse_response_events(post_response(stream=True, tools=[FIND_TOOL], reasoning={"summary": summary}))
    assert get_collapsed_event_types(events) == [
        *("created", "in_progress"),
        *(
            "output_item.added",
            f"{part_event}.added",
            f"{text_event}.delta",
            f"{text_event}.done",
            f"{part_event}.done",
            "output_item.done",
        ),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", "output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    reasoning_item = events[-1].response.output[0]
    assert [entry.text for entry in (reasoning_item.summary if summary else reasoning_item.content)] == ["ok"]


def test_response_is_incomplete_at_output_token_limit(post_response, stream):
    response = parse_response(post_response(stream=stream, max_output_tokens=2))
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output[0].status == "incomplete"


def test_stream_ends_with_failed_response_when_engine_fails(post_response, engine):
    engine.set_response(["Hi", Pause(0.2), Fail(grpc.StatusCode.INVALID_ARGUMENT, "engine error")])
    *_, error, failed_event = parse_response_events(post_response(stream=True))
    assert (error.type, failed_event.type, failed_event.response.status) == ("error", "response.failed", "failed")
    assert "engine error" in failed_event.response.error.message


def test_response_chain_renders_tool_call_and_result_once(create_response, engine):
    engine.set_response(format_find_call())
    first_response = create_response("QUESTION", tools=[FIND_TOOL])
    engine.set_response("Found.")
    second_response = create_response(
        [FIND_RESULT_ITEM | {"call_id": first_response.output[0].call_id}], after=first_response, tools=[FIND_TOOL]
    )
    create_response("NEXT", after=second_response, tools=[FIND_TOOL])
    prompt = engine.last_request.prompt
    texts = ["QUESTION", '"oak"', "RESULT", "Found.", "NEXT"]
    assert [prompt.count(text) for text in texts] == [1] * len(texts)
    assert sorted(texts, key=prompt.index) == texts


def test_input_items_are_paginated_in_both_orders(create_response, client, stack):
    response = create_response(
        [*USER_MESSAGES, FIND_CALL_ITEM, FIND_RESULT_ITEM, {"role": "user", "content": "More"}],
        after=create_response("First"),
    )
    items_response = stack.http.get(f"{RESPONSES_PATH}/{response.id}/input_items?order=asc")
    items = parse_strict_json(ResponseItemList, items_response).data
    assert [item.type for item in items] == [*["message"] * 3, "function_call", "function_call_output", "message"]
    ids = [item.id for item in items]
    pages = client.responses.input_items.list(response.id, limit=4)
    assert (len(set(ids)), len(pages.data), pages.has_more) == (6, 4, True)
    assert [item.id for item in pages] == ids[::-1]
    assert_error_response(stack.http.get(f"{RESPONSES_PATH}/{response.id}/input_items?after=msg_0"), 400)
    assert_error_response(stack.http.get(f"{RESPONSES_PATH}/{response.id}/input_items?limit=0"), 400)
    assert_error_response(stack.http.get(f"{RESPONSES_PATH}/resp_0/input_items"), 404)


def test_input_token_count_matches_usage_without_engine_request(create_response, client, engine):
    fields = {
        "input": "More",
        "instructions": "Be brief.",
        "tools": [FIND_TOOL],
        "previous_response_id": create_response("Hi").id,
    }
    token_count = client.responses.input_tokens.count(model=engine.name, **fields)
    assert len(engine.requests) == 1
    assert token_count.input_tokens == client.responses.create(model=engine.name, **fields).usage.input_tokens


def test_stored_response_retains_metadata(create_response, client):
    assert client.responses.retrieve(create_response("Hi", metadata={"k": "v"}).id).metadata == {"k": "v"}


@pytest.mark.parametrize(
    "early_items",
    [[], [FIND_CALL_ITEM, FIND_RESULT_ITEM], [FIND_CALL_ITEM]],
    ids=["text", "answered-call", "ignored-call"],
)
def test_truncation_drops_oldest_turns_only_when_auto(post_response, engines, early_items):
    turns = [
        {"role": role, "content": f"{role} {turn_index}."} for turn_index in range(30) for role in ("user", "assistant")
    ]
    fields = {"model": "short", "instructions": "RULES", "input": [*USER_MESSAGES, *early_items, *turns[:-1]]}
    assert assert_error_response(post_response(**fields), 400)["code"] == "context_length_exceeded"
    assert parse_response(post_response(**fields, truncation="auto")).truncation == "auto"
    engine_request = engines["short"].last_request
    assert "RULES" in engine_request.prompt
    assert "user 28." in engine_request.prompt
    assert "user 29." in engine_request.prompt
    assert "user 0." not in engine_request.prompt
    assert len(engine_request.prompt_ids) < SHORT_CONTEXT_LENGTH


def test_truncation_fails_when_last_message_exceeds_context(post_response):
    response = post_response(model="short", input="word " * SHORT_CONTEXT_LENGTH, truncation="auto")
    assert assert_error_response(response, 400)["code"] == "context_length_exceeded"


def test_logprobs_cover_text_and_exclude_reasoning(post_response, engine, stream):
    engine.set_response("<think>ok</think>\n\nHello there.")
    response = parse_response(post_response(stream=stream, top_logprobs=2, include=["message.output_text.logprobs"]))
    logprobs = response.output[1].content[0].logprobs
    assert "".join(entry.token for entry in logprobs) == "Hello there."
    assert {(entry.logprob, len(entry.top_logprobs)) for entry in logprobs} == {(SAMPLED_LOGPROB, 2)}


def test_text_format_constrains_engine_and_is_echoed(post_response, engine):
    engine.set_response('{"q": "oak"}')
    response = parse_response(
        post_response(text={"format": {"type": "json_schema", "name": "query", "schema": FIND_SCHEMA}})
    )
    assert (json.loads(response.output_text), response.text.format.schema_) == ({"q": "oak"}, FIND_SCHEMA)
    assert '"q"' in engine.last_request.sampling.json_schema + engine.last_request.sampling.structural_tag


def test_response_messages_contain_engine_prompt_and_output_when_enabled(post_response, engine, model, stream):
    engine.set_response("<think>ok</think>Yes")
    response = parse_response(post_response(stream=stream, enable_response_messages=True))
    engine_request = engine.last_request
    for messages, ids in (
        (response.input_messages, engine_request.prompt_ids),
        (response.output_messages, engine_request.output_ids),
    ):
        assert messages == [{"type": "raw_message_tokens", "message": model.decode(ids), "tokens": ids}]
    assert "input_messages" not in post_response().json()
