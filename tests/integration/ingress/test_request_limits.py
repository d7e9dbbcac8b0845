"""Limits on a request's decoded size, and the request id of every response."""

import json

import anthropic
import openai
import pytest

from tests.support.api_variants import CHAT_PATH
from tests.support.messages import DEFAULT_MESSAGES
from tests.support.raw_http import assert_error_response, post_without_reading
from tests.support.script import Latch
from tokenbus.apis.json_size import MAX_CONTAINERS

MANY_ARRAYS = "[" + "[]," * MAX_CONTAINERS + "[]]"
OVERSIZED_BODY = f'{{"type": "response.create", "user": {MANY_ARRAYS}}}'


@pytest.mark.parametrize("path", [CHAT_PATH, "/v1/conversations", "/v1/batches", "/v1/messages/batches"])
def test_body_with_too_many_values_returns_413(stack, path):
    response = stack.http.post(path, content=OVERSIZED_BODY)
    assert response.status_code == 413
    assert "JSON arrays and objects" in response.json()["error"]["message"]


def test_websocket_frame_with_too_many_values_gets_an_error_event(client):
    with client.responses.connect() as connection:
        connection.send_raw(OVERSIZED_BODY)
        assert json.loads(connection.recv_bytes())["error"]["code"] == "request_too_large"


def test_tool_call_arguments_with_too_many_values_return_413(post):
    call = {"type": "function_call", "call_id": "call_1", "name": "find", "arguments": f'{{"a": {MANY_ARRAYS}}}'}
    output = {"type": "function_call_output", "call_id": "call_1", "output": ""}
    response = post("/v1/responses", input=[*DEFAULT_MESSAGES, call, output])
    assert "`arguments`" in assert_error_response(response, 413)["message"]


def test_many_prompts_with_large_parameters_return_413(post, engine):
    response = post("/v1/completions", prompt=["a"] * 2048, logit_bias=dict.fromkeys(range(1000), 1))
    assert "`logit_bias`" in assert_error_response(response, 413)["message"]
    assert not engine.requests


def test_disconnect_after_pipelined_request_aborts_engine_request(stack, engine):
    engine.set_response([Latch()])
    with post_without_reading(
        stack.port, CHAT_PATH, {"model": engine.name, "messages": DEFAULT_MESSAGES}
    ) as connection:
        engine.wait_until_running()
        connection.sendall(b"GET /health/live HTTP/1.1\r\nhost: localhost\r\n\r\n")
    engine.wait_until_idle()


@pytest.mark.parametrize(
    ("method", "path", "headers"),
    [
        ("GET", "/health/live", {}),
        ("GET", "/v1/models", {}),
        ("GET", "/unknown", {}),
        ("GET", "/v1/files?limit=x", {}),
        ("GET", CHAT_PATH, {}),
        ("POST", CHAT_PATH, {}),
        ("POST", CHAT_PATH, {"origin": "https://elsewhere.example"}),
    ],
)
def test_every_response_has_a_unique_request_id(stack, method, path, headers):
    responses = [stack.http.request(method, path, headers=headers) for _ in range(2)]
    assert all(response.headers["x-request-id"] == response.headers["request-id"] for response in responses)
    assert len({response.headers["request-id"] for response in responses}) == 2


def test_sdks_expose_the_request_id(stack, engine):
    message = stack.anthropic.messages.create(model=engine.name, max_tokens=9, messages=DEFAULT_MESSAGES)
    assert message._request_id == message.id
    with pytest.raises(anthropic.NotFoundError) as anthropic_error:
        stack.anthropic.messages.create(model="unknown", max_tokens=9, messages=DEFAULT_MESSAGES)
    with pytest.raises(openai.NotFoundError) as openai_error:
        stack.client.responses.create(model="unknown", input="Hi")
    assert anthropic_error.value.request_id and openai_error.value.request_id
