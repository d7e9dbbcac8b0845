"""`mcp` tools, which run on the server."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from openai.types.responses import Response, ResponseItemList

from tests.support.batches import create_batch, get_batch_results, make_batch_file, wait_for_batch_end
from tests.support.messages import FIND_TOOL, dump_output_items, make_item_reference, make_user_message
from tests.support.model_output import REASONING_BLOCK, TOOL_RESULT_MARKER, format_tool_call
from tests.support.raw_http import assert_error_response
from tests.support.recorded_request import are_prompts_prefix_chained
from tests.support.response_parsing import get_output_types, parse_response_events, parse_strict_json
from tests.support.script import Fail
from tests.support.waiting import wait_until

SINGLE_CALL_OUTPUT_TYPES = ["mcp_list_tools", "mcp_call", "message"]


def script_tool_calls(engine, *tool_names):
    """Make `engine` call `tool_names` on the MCP server "shop", and generate "Done." after a tool result."""
    engine.set_response("\n".join(format_tool_call(f"shop__{tool_name}") for tool_name in tool_names))
    engine.set_response("Done.", prompt_contains=TOOL_RESULT_MARKER)


def make_approval_response(request, approve=True, **fields):
    return {"type": "mcp_approval_response", "approval_request_id": request.id, "approve": approve, **fields}


def test_mcp_result_is_passed_to_model_and_stored(create_valid_response, stack, engine, mcp_server, stream):
    script_tool_calls(engine, "price")
    response = create_valid_response(
        "Price?", tools=[mcp_server.make_tool_spec(authorization="secret-token")], stream=stream
    )
    list_tools_item, call_item, _ = response.output
    assert get_output_types(response) == SINGLE_CALL_OUTPUT_TYPES
    assert response.output_text == "Done."
    assert mcp_server.calls == ["price"]
    assert [tool.name for tool in list_tools_item.tools] == ["price", "buy", "fail", "hang"]
    assert (call_item.server_label, call_item.name, call_item.output) == ("shop", "price", "It costs 42 coins.")
    assert response.usage.input_tokens == sum(len(request.prompt_ids) for request in engine.requests)
    assert {headers[b"authorization"] for _, headers in mcp_server.requests} == {b"Bearer secret-token"}
    assert "secret-token" not in response.model_dump_json()
    assert parse_strict_json(Response, stack.http.get(f"/v1/responses/{response.id}")) == response

    next_response = create_valid_response("Thanks.", previous_response_id=response.id)
    assert "42 coins" in engine.last_request.prompt
    input_items = parse_strict_json(
        ResponseItemList, stack.http.get(f"/v1/responses/{next_response.id}/input_items?order=asc")
    )
    assert input_items.data[1].output == call_item.output


def test_mcp_stream_emits_list_tools_and_call_events(post, engine, mcp_server):
    script_tool_calls(engine, "price")
    events = parse_response_events(
        post("/v1/responses", input="Price?", tools=[mcp_server.make_tool_spec()], stream=True)
    )
    assert [event.type.removeprefix("response.mcp_") for event in events if "mcp" in event.type] == [
        *("list_tools.in_progress", "list_tools.completed"),
        *("call.in_progress", "call_arguments.delta", "call_arguments.done", "call.completed"),
    ]
    done_items = [(event.output_index, event.item) for event in events if event.type == "response.output_item.done"]
    assert done_items == list(enumerate(events[-1].response.output))


def test_response_messages_list_every_step_and_each_extends_previous(create_valid_response, engine, mcp_server, stream):
    engine.set_response(REASONING_BLOCK + format_tool_call("shop__price", fruit="fig"))
    engine.set_response(REASONING_BLOCK + format_tool_call("shop__buy"), prompt_contains="42 coins")
    engine.set_response("Done.", prompt_contains="Bought.")
    response = create_valid_response(
        "Buy.", tools=[mcp_server.make_tool_spec()], enable_response_messages=True, stream=stream
    )
    prompts = [message["tokens"] for message in response.input_messages]
    outputs = [message["tokens"] for message in response.output_messages]
    assert prompts == [request.prompt_ids for request in engine.requests]
    assert len(prompts) == 3
    for prompt_ids, output_ids, next_prompt_ids in zip(prompts, outputs, prompts[1:], strict=False):
        assert next_prompt_ids[: len(prompt_ids) + len(output_ids)] == prompt_ids + output_ids


@pytest.mark.parametrize("allowed_tools", [["price"], {"read_only": True}])
def test_prompt_contains_only_allowed_tools(create_valid_response, engine, mcp_server, allowed_tools):
    script_tool_calls(engine, "buy")
    response = create_valid_response(
        "Buy.", tools=[mcp_server.make_tool_spec(allowed_tools=allowed_tools, server_url=None)]
    )
    assert [tool.name for tool in response.output[0].tools] == ["price"]
    assert "shop__buy" not in engine.last_request.prompt
    assert mcp_server.calls == []


def test_required_tool_choice_applies_once_and_allowed_tools_persist(create_valid_response, engine, mcp_server):
    script_tool_calls(engine, "price")
    engine.set_response(format_tool_call("shop__buy"), prompt_contains=TOOL_RESULT_MARKER)
    engine.set_response("Done.", prompt_contains="Bought.")
    allowed_tools = [{"type": "mcp", "server_label": "shop", "name": "price"}]
    create_valid_response(
        "Price?",
        tools=[mcp_server.make_tool_spec()],
        tool_choice={"type": "allowed_tools", "mode": "required", "tools": allowed_tools},
    )
    assert mcp_server.calls == ["price"]


@pytest.mark.parametrize("continuation_mode", ["previous", "replay", "reference", "conversation"])
def test_mcp_call_runs_only_after_approval(create_valid_response, client, engine, mcp_server, continuation_mode):
    script_tool_calls(engine, "buy")
    fields = {"tools": [mcp_server.make_tool_spec(require_approval=None)]}
    if continuation_mode == "conversation":
        fields["conversation"] = client.conversations.create().id
    first_response = create_valid_response("Buy.", **fields)
    assert (get_output_types(first_response), mcp_server.calls) == (["mcp_list_tools", "mcp_approval_request"], [])
    earlier_items = {
        "replay": dump_output_items(first_response),
        "reference": list(map(make_item_reference, first_response.output)),
    }.get(continuation_mode)
    items = [make_user_message("Buy."), *earlier_items] if earlier_items else []
    items.append(make_approval_response(first_response.output[1]))
    previous_response_id = first_response.id if continuation_mode == "previous" else None
    second_response = create_valid_response(items, previous_response_id=previous_response_id, **fields)
    assert get_output_types(second_response) == SINGLE_CALL_OUTPUT_TYPES
    assert second_response.output[1].approval_request_id == first_response.output[1].id
    assert are_prompts_prefix_chained(engine.requests)
    if earlier_items:
        create_valid_response([*items, *dump_output_items(second_response), make_user_message("Thanks.")], **fields)
    assert mcp_server.calls == ["buy"]


def test_denied_call_is_skipped_and_reason_reaches_prompt(create_valid_response, post, engine, mcp_server):
    script_tool_calls(engine, "price", "buy")
    tools = [mcp_server.make_tool_spec(require_approval={"never": {"tool_names": ["price"]}})]
    first_response = create_valid_response("Buy.", tools=tools)
    assert get_output_types(first_response) == ["mcp_list_tools", "mcp_call", "mcp_approval_request"]
    denial = make_approval_response(first_response.output[2], approve=False, reason="Too expensive.")
    create_valid_response([denial], previous_response_id=first_response.id, tools=tools)
    assert mcp_server.calls == ["price"]
    assert "Too expensive." in engine.last_request.prompt
    error_response = post("/v1/responses", input=[make_user_message("Buy."), denial], tools=tools)
    assert "No approval request" in assert_error_response(error_response, 400)["message"]


def test_approval_is_rejected_when_request_omits_tool(create_valid_response, post, engine, mcp_server):
    script_tool_calls(engine, "buy")
    first_response = create_valid_response("Buy.", tools=[mcp_server.make_tool_spec(require_approval="always")])
    http_response = post(
        "/v1/responses",
        input=[make_approval_response(first_response.output[1])],
        previous_response_id=first_response.id,
    )
    assert assert_error_response(http_response, 400)["param"] == "tools"


def test_function_call_ends_agent_loop(create_valid_response, engine, mcp_server):
    engine.set_response(format_tool_call("shop__price") + "\n" + format_tool_call("find", q="oak"))
    response = create_valid_response("Both.", tools=[mcp_server.make_tool_spec(), {"type": "function", **FIND_TOOL}])
    assert (get_output_types(response), len(engine.requests)) == (["mcp_list_tools", "function_call", "mcp_call"], 1)


@pytest.mark.parametrize("other_tools", [[], [{"type": "function", **FIND_TOOL}]])
@pytest.mark.parametrize("max_tool_calls", [0, 3])
def test_mcp_calls_stop_at_max_tool_calls(create_valid_response, engine, mcp_server, max_tool_calls, other_tools):
    engine.set_response(format_tool_call("shop__price") + "\n" + format_tool_call("shop__price"))
    create_valid_response("Price?", tools=[mcp_server.make_tool_spec(), *other_tools], max_tool_calls=max_tool_calls)
    assert len(mcp_server.calls) == max_tool_calls


def test_max_output_tokens_applies_across_all_steps(create_valid_response, engine, mcp_server):
    engine.set_response(format_tool_call("shop__price"))
    response = create_valid_response("Price?", tools=[mcp_server.make_tool_spec()], max_output_tokens=70)
    assert (response.status, response.usage.output_tokens) == ("incomplete", 70)
    assert mcp_server.calls


@pytest.mark.parametrize(("tool_name", "expected_error"), [("fail", "Sold out."), ("hang", "did not answer within")])
def test_tool_error_or_timeout_marks_call_failed_and_reaches_prompt(
    create_valid_response, engine, mcp_server, tool_name, expected_error
):
    script_tool_calls(engine, tool_name)
    response = create_valid_response("Go.", tools=[mcp_server.make_tool_spec()], stream=True)
    assert (response.status, response.output[1].status) == ("completed", "failed")
    assert expected_error in response.output[1].error.content
    assert expected_error in engine.last_request.prompt


def test_list_tools_failure_returns_http_424(post, stream):
    http_response = post("/v1/responses", input="Hi", tools=[{"type": "mcp", "server_label": "gone"}], stream=stream)
    assert assert_error_response(http_response, 424)["code"] == "mcp_list_tools_failed"


def test_tools_exceeding_context_return_http_400(post, short_context_engine, mcp_server):
    tools = [mcp_server.make_tool_spec(server_description="Fruit. " * 200)]
    http_response = post("/v1/responses", model=short_context_engine.name, input="Hi", tools=tools, stream=True)
    assert assert_error_response(http_response, 400)["code"] == "context_length_exceeded"


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("url_suffix", ["2", "/../other", "?x=1"])
def test_unconfigured_server_url_is_rejected_without_contact(post, mcp_server, url_suffix, background):
    http_response = post(
        "/v1/responses",
        input="Hi",
        tools=[mcp_server.make_tool_spec(server_url=mcp_server.url + url_suffix)],
        background=background,
    )
    assert (assert_error_response(http_response, 400)["code"], mcp_server.requests) == ("unsupported_tool", [])


def test_error_is_not_retryable_after_tool_call(post, engine, mcp_server):
    script_tool_calls(engine, "buy")
    engine.set_response([Fail(grpc.StatusCode.INTERNAL)], prompt_contains=TOOL_RESULT_MARKER)
    http_response = post("/v1/responses", input="Buy.", tools=[mcp_server.make_tool_spec()])
    assert assert_error_response(http_response, 500)["code"] == "failed_after_tool_call"
    assert http_response.headers["x-should-retry"] == "false"


def test_mcp_call_is_not_repeated_after_tools_worker_is_killed(create_valid_response, stack, engine, mcp_server):
    script_tool_calls(engine, "hang", "price")
    with ThreadPoolExecutor() as pool:
        response_future = pool.submit(create_valid_response, "Go.", tools=[mcp_server.make_tool_spec()])
        wait_until(lambda: mcp_server.calls, "the call to start")
        stack.kill_role("tools")
        _, interrupted_call, next_call, _ = response_future.result().output
    assert (interrupted_call.status, next_call.status, mcp_server.calls) == ("failed", "completed", ["hang", "price"])
    assert "unknown" in interrupted_call.error.content


def test_mcp_calls_in_jobs_are_not_repeated_after_jobs_worker_is_killed(
    create_valid_response, stack, client, engine, mcp_server
):
    script_tool_calls(engine, "buy", "hang", "price")
    body = {"model": engine.name, "input": "Go.", "tools": [mcp_server.make_tool_spec()]}
    batch = create_batch(client, make_batch_file([body]))
    background_response = create_valid_response(**body, background=True)
    wait_until(lambda: mcp_server.calls.count("hang") == 2, "both calls to start")
    stack.kill_role("jobs")
    (line,) = get_batch_results(client, wait_for_batch_end(client, batch))
    events = parse_response_events(stack.http.get(f"/v1/responses/{background_response.id}?stream=true"))
    for response in (events[-1].response, Response.model_validate_json(json.dumps(line["response"]["body"]))):
        assert [item.status for item in response.output[1:]] == ["completed", "failed", "completed", "completed"]
    assert sorted(mcp_server.calls) == sorted(["buy", "hang", "price"] * 2)
    assert [event.output_index for event in events if event.type == "response.output_item.added"] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "fields",
    [
        {"require_approval": {"never": {"toolNames": ["price"]}}},
        {"require_approval": {"never": {"read_only": False}, "allways": {"tool_names": ["buy"]}}},
        {"allowed_tools": {"names": ["price"]}},
    ],
)
def test_tool_filter_is_rejected_when_field_is_unknown(post, engine, mcp_server, fields):
    script_tool_calls(engine, "buy")
    http_response = post("/v1/responses", input="Buy.", tools=[mcp_server.make_tool_spec(**fields)])
    assert "unknown field" in assert_error_response(http_response, 400)["message"]


def test_mcp_call_requires_approval_when_never_filter_is_empty(create_valid_response, engine, mcp_server):
    script_tool_calls(engine, "buy")
    response = create_valid_response("Buy.", tools=[mcp_server.make_tool_spec(require_approval={"never": {}})])
    assert (get_output_types(response)[-1], mcp_server.calls) == ("mcp_approval_request", [])


@pytest.mark.parametrize(
    "fields", [{"authorization": "secret-token\n"}, {"headers": {"a b": "c"}}, {"headers": {"a": "é"}}]
)
def test_invalid_header_is_rejected_without_echoing_value(post, mcp_server, fields):
    http_response = post("/v1/responses", input="Hi", tools=[mcp_server.make_tool_spec(**fields)])
    assert assert_error_response(http_response, 400)["param"] == "tools[0]"
    assert "secret-token" not in http_response.text


@pytest.mark.parametrize("tool_name", ["buy", "fail"])
def test_stored_mcp_call_equals_returned_item(create_valid_response, client, engine, mcp_server, tool_name):
    script_tool_calls(engine, tool_name)
    fields = {
        "tools": [mcp_server.make_tool_spec(require_approval="always")],
        "conversation": client.conversations.create().id,
    }
    _, call_item, _ = create_valid_response(
        [make_approval_response(create_valid_response("Go.", **fields).output[1])], **fields
    ).output
    copy_conversation_id = client.conversations.create(items=[call_item.to_dict()]).id
    for conversation_id in (fields["conversation"], copy_conversation_id):
        stored_item = client.conversations.items.retrieve(call_item.id, conversation_id=conversation_id)
        assert stored_item.to_dict() == call_item.to_dict()


def test_denied_call_is_listed_as_failed(create_valid_response, client, engine, mcp_server):
    script_tool_calls(engine, "buy")
    fields = {
        "tools": [mcp_server.make_tool_spec(require_approval="always")],
        "conversation": client.conversations.create().id,
    }
    create_valid_response(
        [make_approval_response(create_valid_response("Go.", **fields).output[1], approve=False)], **fields
    )
    items = client.conversations.items.list(fields["conversation"])
    assert [item.status for item in items if item.type == "mcp_call"] == ["failed"]


def test_tool_choice_is_rejected_when_server_lacks_tool(post, mcp_server, stream):
    choice = {"type": "mcp", "server_label": "shop", "name": "unknown_tool"}
    http_response = post(
        "/v1/responses", input="Hi", tools=[mcp_server.make_tool_spec()], tool_choice=choice, stream=stream
    )
    assert assert_error_response(http_response, 400)["param"] == "tool_choice"
