"""Responses over a WebSocket."""

import pytest
from openai.types.responses import ResponsesServerEvent
from pydantic import TypeAdapter

from tests.support.messages import make_user_message
from tests.support.model_output import format_tool_call
from tests.support.response_parsing import get_output_types
from tests.support.script import RepeatForever

SERVER_EVENT_ADAPTER = TypeAdapter(ResponsesServerEvent)
NOT_FOUND_CODE = "previous_response_not_found"


@pytest.fixture
def run_turn(engine):
    def send_and_receive(connection, input, **fields):
        """Send `response.create` on `connection`, and return the completed response or the error code."""
        connection.send({"type": "response.create", "model": engine.name, "input": input, "store": False, **fields})
        while True:
            event = SERVER_EVENT_ADAPTER.validate_json(connection.recv_bytes(), strict=True)
            if event.type in ("error", "response.completed"):
                return event.error.code if event.type == "error" else event.response

    return send_and_receive


def test_unstored_response_is_continued_on_same_connection(run_turn, client, engine):
    with client.responses.connect() as connection:
        last_response = run_turn(connection, "Zero.", generate=False, stream=True)
        assert (last_response.output, engine.requests) == ([], [])
        for text in ("One.", "Two."):
            last_response = run_turn(connection, text, previous_response_id=last_response.id)
    assert [engine.last_request.prompt.count(text) for text in ("Zero.", "One.", "Two.", "Hello there.")] == [1] * 4


def test_continuation_is_limited_to_connection_if_unstored_and_tenant_if_stored(run_turn, client, other_tenant_client):
    with client.responses.connect() as connection, client.responses.connect() as other_connection:
        stored_response = run_turn(connection, "Hi", store=True)
        unstored_response = run_turn(connection, "Hi", previous_response_id=stored_response.id)
        assert run_turn(other_connection, "More.", previous_response_id=unstored_response.id) == NOT_FOUND_CODE
        assert run_turn(other_connection, "More.", previous_response_id=stored_response.id).status == "completed"
        with other_tenant_client.responses.connect() as other_tenant_connection:
            assert {
                run_turn(other_tenant_connection, "More.", previous_response_id=response.id)
                for response in (stored_response, unstored_response)
            } == {NOT_FOUND_CODE}
        assert run_turn(connection, "More.", previous_response_id=unstored_response.id).status == "completed"


def test_failed_turn_evicts_previous_unstored_response(run_turn, client):
    with client.responses.connect() as connection:
        first_response = run_turn(connection, "Hi")
        unmatched_tool_result = [{"type": "function_call_output", "call_id": "none", "output": ""}]
        assert run_turn(connection, unmatched_tool_result, previous_response_id=first_response.id) == "invalid_request"
        assert run_turn(connection, "More.", previous_response_id=first_response.id) == NOT_FOUND_CODE


def test_mcp_approval_continues_unstored_response(run_turn, client, engine, mcp_server):
    engine.set_response(format_tool_call("shop__buy"))
    engine.set_response("Done.", prompt_contains="Bought.")
    tools = [mcp_server.make_tool_spec(require_approval="always")]
    with client.responses.connect() as connection:
        first_response = run_turn(connection, [make_user_message("Buy.")], tools=tools)
        approval = {
            "type": "mcp_approval_response",
            "approval_request_id": first_response.output[1].id,
            "approve": True,
        }
        second_response = run_turn(connection, [approval], tools=tools, previous_response_id=first_response.id)
    assert get_output_types(second_response) == ["mcp_list_tools", "mcp_call", "message"]


def test_closing_connection_aborts_engine_request(client, engine):
    engine.set_response([RepeatForever()])
    with client.responses.connect() as connection:
        connection.send({"type": "response.create", "model": engine.name, "input": "Hi"})
        engine.wait_until_running()
    engine.wait_until_idle()


def test_request_with_generate_false_fails_when_previous_response_is_unknown(run_turn, client):
    with client.responses.connect() as connection:
        assert run_turn(connection, "Hi", generate=False, previous_response_id="resp_unknown") == NOT_FOUND_CODE
