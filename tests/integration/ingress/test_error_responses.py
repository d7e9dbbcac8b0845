"""A request that is rejected before generation gets an HTTP error response, even if it sets `stream`."""

import http.client
import json

import grpc
import pytest

from tests.support.api_variants import CHAT_PATH, RESPONSES_PATH
from tests.support.raw_http import assert_error_response, make_request_head, open_connection
from tests.support.script import Fail
from tests.support.stack import ROLES

MIB = 2**20
MAX_BODY_MIB = 64
ACCEPTED_NESTING_DEPTH = 2_000
JSON_HEADERS = {"Content-Type": "application/json"}

parametrize_api_path = pytest.mark.parametrize("path", [CHAT_PATH, RESPONSES_PATH])


@pytest.fixture
def post_with_fields(stack, api_variant, engine):
    return lambda **fields: stack.http.post(api_variant.path, json=api_variant.build_body(engine.name) | fields)


@parametrize_api_path
@pytest.mark.parametrize("body", [b"", b'{"model": "scripted", ', b"[]", b"null", b'{"model": "\xff"}'])
def test_non_object_body_returns_400(stack, path, body):
    assert_error_response(stack.http.post(path, content=body, headers=JSON_HEADERS), 400)


@pytest.mark.parametrize(
    ("field", "value"),
    [("temperature", "hot"), ("temperature", -1), ("top_p", 7), ("model", 7), ("stream", "yes"), ("stop", 7)],
)
def test_error_names_param_when_type_or_range_is_invalid(post_with_fields, engine, field, value):
    assert assert_error_response(post_with_fields(**{field: value}), 400)["param"] == field
    assert not engine.requests


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT_PATH, {}, "messages"),
        (CHAT_PATH, {"messages": []}, "messages"),
        (CHAT_PATH, {"messages": "Hi"}, "messages"),
        (CHAT_PATH, {"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
        (CHAT_PATH, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 0}, "max_tokens"),
        (CHAT_PATH, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": -1}, "max_tokens"),
        (RESPONSES_PATH, {"input": 7}, "input"),
        (RESPONSES_PATH, {"input": "Hi", "max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES_PATH, {"input": "Hi", "max_output_tokens": 2**40}, "max_output_tokens"),
        (RESPONSES_PATH, {"input": "Hi", "previous_response_id": 7}, "previous_response_id"),
    ],
)
def test_error_names_param_when_api_specific_field_is_invalid(stack, engine, path, fields, param):
    assert assert_error_response(stack.http.post(path, json={"model": engine.name, **fields}), 400)["param"] == param


def test_seed_is_accepted_when_it_overflows_engine_field(send_prompt):
    assert send_prompt(seed=2**40).content == "Hello there."


def test_unknown_model_returns_404(post_with_fields):
    error = assert_error_response(post_with_fields(model="no-such-model"), 404)
    assert error["code"] == "model_not_found"
    assert "no-such-model" in error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "unknown_id", ["resp_" + "0" * 32, "a b.*.>\r\n", "é", "x" * 10_000], ids=lambda text: text[:5]
)
def test_unknown_previous_response_id_returns_400(stack, engine, unknown_id, stream):
    body = {"model": engine.name, "input": "Hi", "previous_response_id": unknown_id, "stream": stream}
    error = assert_error_response(stack.http.post(RESPONSES_PATH, json=body), 400)
    assert (error["param"], error["code"]) == ("previous_response_id", "response_not_found")


@pytest.mark.parametrize("method", ["GET", "DELETE"])
@pytest.mark.parametrize("unknown_id", ["resp_" + "0" * 32, "*", "%3E", "a%20b"])
def test_unknown_response_id_returns_404(stack, method, unknown_id):
    error = assert_error_response(stack.http.request(method, f"{RESPONSES_PATH}/{unknown_id}"), 404)
    assert error["code"] == "response_not_found"


def test_unknown_route_or_method_returns_openai_error(stack):
    assert_error_response(stack.http.get("/v1/unknown-route"), 404)
    assert_error_response(stack.http.get(CHAT_PATH), 405)


def test_engine_rejection_returns_400_with_engine_message(post_with_fields, engine):
    engine.set_response([Fail(grpc.StatusCode.INVALID_ARGUMENT, "min_p is not supported here")])
    assert "min_p is not supported here" in assert_error_response(post_with_fields(), 400)["message"]
    assert len(engine.requests) == 1


@parametrize_api_path
def test_body_is_rejected_before_upload_when_content_length_exceeds_limit(stack, path):
    with open_connection(stack.port) as connection:
        connection.sendall(make_request_head(stack.port, path, MAX_BODY_MIB * MIB + 1))
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert response.status == 413
        assert response.headers["x-tokenbus-error-code"] == json.load(response)["error"]["code"]


def test_chunked_body_is_rejected_when_it_exceeds_limit(stack):
    body_chunks = (b" " * MIB for _ in range(MAX_BODY_MIB + 1))
    assert_error_response(stack.http.post(CHAT_PATH, content=body_chunks, headers=JSON_HEADERS), 413)


def test_body_is_accepted_at_size_limit(stack, engine):
    body = json.dumps({"model": engine.name, "input": "Hi"}).encode().ljust(MAX_BODY_MIB * MIB)
    assert stack.http.post(RESPONSES_PATH, content=body, headers=JSON_HEADERS).status_code == 200


@pytest.mark.parametrize("field", ["unknown_field", "metadata", "messages", "input"])
def test_excessively_nested_body_returns_400(stack, api_variant, engine, field):
    depth = 3_000_000  # msgspec's recursion limit is the size of the C stack.
    body = json.dumps(api_variant.build_body(engine.name) | {field: "NESTED"}).replace(
        '"NESTED"', "[" * depth + "]" * depth
    )
    assert_error_response(stack.http.post(api_variant.path, content=body, headers=JSON_HEADERS), 400)


@pytest.mark.parametrize("depth", [ACCEPTED_NESTING_DEPTH, 15_000, 100_000, 3_000_000])
@pytest.mark.parametrize("path", ["/v1/messages", CHAT_PATH])
def test_deeply_nested_tool_call_input_crashes_no_process(stack, engine, path, depth):
    """Ingress decodes the tool input of Messages (an object); preprocess decodes that of Chat (a string)."""
    arguments = '{"a":' + "[" * depth + "]" * depth + "}"
    if path == CHAT_PATH:
        tool_call = {"id": "call_1", "type": "function", "function": {"name": "lookup", "arguments": arguments}}
        tool_messages = [
            {"role": "assistant", "tool_calls": [tool_call]},
            {"role": "tool", "tool_call_id": "call_1", "content": ""},
        ]
    else:
        tool_messages = [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "call_1", "name": "lookup", "input": "NESTED"}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": ""}]},
        ]
    body = {"model": engine.name, "max_tokens": 5, "messages": [{"role": "user", "content": "Hi"}]}
    nested_body = json.dumps(body | {"messages": body["messages"] + tool_messages}).replace('"NESTED"', arguments)
    process_ids = [stack.find_process(role).pid for role in ROLES]

    response = stack.http.post(path, content=nested_body, headers=JSON_HEADERS)

    if depth == ACCEPTED_NESTING_DEPTH or response.status_code == 200:
        assert response.status_code == 200, response.text
        assert "[" * depth in engine.last_request.prompt
    else:
        assert response.status_code == 400
        assert response.headers["x-tokenbus-error-code"] in ("nested_too_deeply", "context_length_exceeded")
    assert stack.http.post(path, json=body).status_code == 200
    assert [stack.find_process(role).pid for role in ROLES] == process_ids


def test_brackets_in_strings_do_not_count_as_nesting(send_prompt, engine):
    send_prompt('"' + "[{" * 5000)
    assert "[{" * 5000 in engine.last_request.prompt


@pytest.mark.parametrize("origin", ["https://elsewhere.example", "http://127.0.0.1.elsewhere.example", "null"])
def test_cross_origin_inference_request_returns_403(stack, api_variant, engine, origin):
    response = stack.http.post(api_variant.path, json=api_variant.build_body(engine.name), headers={"Origin": origin})
    assert_error_response(response, 403)
    assert "access-control-allow-origin" not in response.headers
    assert not engine.requests


def test_cross_origin_retrieve_and_delete_return_403(stack, create_response):
    path = f"{RESPONSES_PATH}/{create_response('Hi').id}"
    for method in ["GET", "DELETE"]:
        assert_error_response(stack.http.request(method, path, headers={"Origin": "https://elsewhere.example"}), 403)
    assert stack.http.get(path).status_code == 200


def test_same_origin_request_is_accepted(stack, engine):
    response = stack.http.post(
        RESPONSES_PATH, json={"model": engine.name, "input": "Hi"}, headers={"Origin": stack.url}
    )
    assert response.status_code == 200
