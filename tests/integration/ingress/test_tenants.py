"""Keys, tenants and their limits, on two ingresses."""

import json
import re

import anthropic
import openai
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.api_variants import NON_STREAMING, STREAMING
from tests.support.mock_vllm import MockVllmEngine
from tests.support.ports import find_free_port
from tests.support.process import run_tokenbus
from tests.support.raw_http import assert_error_response, make_auth_headers
from tests.support.script import Latch, RepeatForever
from tests.support.stack import Stack, create_ingress
from tests.support.waiting import wait_until
from tokenbus.apis.registry import API_ROUTES

ALICE_KEY = "key-of-alice"
ALICE_SECOND_KEY = "key-of-alice-2"
EVE_KEY = "key-of-eve"
CONCURRENCY_LIMITED_KEY = "key-of-concurrency-limited"
RATE_LIMITED_KEY = "key-of-rate-limited"
METRICS_KEY = "key-of-prometheus"
PRIVATE_TEXT = "confidential"
TENANT_ENV = {
    "TOKENBUS_API_KEY": (
        f"alice:{ALICE_KEY},eve:{EVE_KEY},alice:{ALICE_SECOND_KEY},"
        f"concurrency_limited:{CONCURRENCY_LIMITED_KEY},rate_limited:{RATE_LIMITED_KEY}"
    ),
    "TOKENBUS_METRICS_KEY": METRICS_KEY,
    "TOKENBUS_CONCURRENCY_LIMIT": "concurrency_limited=1",
    "TOKENBUS_RATE_LIMIT": "rate_limited=2",
    "TOKENBUS_LOG_LEVEL": "debug",
}
UNAUTHENTICATED_PATHS = {"/health/live", "/health/ready"}
# Routes that take no tenant-scoped id. `make_requests_with_ids` must supply one of Alice's ids to the others.
ROUTES_WITHOUT_IDS = {
    *(("GET", path) for path in (*UNAUTHENTICATED_PATHS, "/metrics", "/v1/models", "/v1/models/{name}")),
    *(("POST", path) for path in ("/v1/completions", "/v1/embeddings", "/generate", "/detokenize", "/v1/files")),
    ("POST", "/v1/conversations"),
}
UPDATE_BODIES = {
    "/v1/conversations/{conversation_id}": {"metadata": {}},
    "/v1/conversations/{conversation_id}/items": {"items": []},
}
LIST_ROUTES = {("GET", path) for path in ("/v1/files", "/v1/batches", "/v1/messages/batches")}
ROUTES_WITH_IDS_IN_BATCH_LINES = {("POST", "/v1/messages/batches")}


class AuthenticatedStack(Stack):
    def list_models(self):
        return {model.id for model in make_client(self, ALICE_KEY).models.list()}


def make_client(server, key):
    return server.client.with_options(api_key=key)


@pytest.fixture(scope="module")
def shared_stack(small_model, tmp_path_factory):
    with (
        MockVllmEngine(small_model) as engine,
        AuthenticatedStack(tmp_path_factory.mktemp("stack"), engine, env=TENANT_ENV) as stack,
    ):
        yield stack


@pytest.fixture(scope="module")
def second_ingress(shared_stack, tmp_path_factory):
    with create_ingress(tmp_path_factory.mktemp("second"), shared_stack.broker_url, env=TENANT_ENV) as server:
        server.wait_until_ready()
        yield server


def list_routes(stack):
    paths = stack.http.get("/openapi.json").json()["paths"]
    assert paths.keys() >= API_ROUTES.keys()
    return {(method.upper(), path) for path, methods in paths.items() for method in methods}


def make_document_messages(file_id):
    return [{"role": "user", "content": [{"type": "document", "source": {"type": "file", "file_id": file_id}}]}]


def create_alice_resources(stack, model):
    """Create each type of resource as Alice. Return the ids by the path prefix of the routes that take them."""
    alice_client = make_client(stack, ALICE_KEY)
    messages = stack.anthropic.with_options(api_key=ALICE_KEY).messages
    first_response = alice_client.responses.create(model=model, input=PRIVATE_TEXT)
    batch_line = {
        "custom_id": "request-1",
        "method": "POST",
        "url": "/v1/responses",
        "body": {"model": model, "input": "endless"},
    }
    batch_file = alice_client.files.create(file=("lines.jsonl", json.dumps(batch_line).encode()), purpose="batch")
    params = {"model": model, "max_tokens": 10**5, "messages": [{"role": "user", "content": "endless"}]}
    return {
        "/v1/conversations": [alice_client.conversations.create(items=[{"role": "user", "content": PRIVATE_TEXT}]).id],
        "/v1/responses": [
            alice_client.responses.create(model=model, input="More.", previous_response_id=first_response.id).id,
            alice_client.responses.create(model=model, input="endless", background=True, stream=False).id,
        ],
        "/v1/files": [
            alice_client.files.create(file=("note.txt", PRIVATE_TEXT.encode()), purpose="user_data").id,
            batch_file.id,
        ],
        "/v1/batches": [
            alice_client.batches.create(
                input_file_id=batch_file.id, endpoint=batch_line["url"], completion_window="24h"
            ).id
        ],
        "/v1/messages/batches": [messages.batches.create(requests=[{"custom_id": "request-1", "params": params}]).id],
    }


def make_bodies_with_ids(ids_by_path):
    """Return, by route path, request bodies that refer to the resources in `ids_by_path`."""
    response_id, _ = ids_by_path["/v1/responses"]
    user_file_id, batch_file_id = ids_by_path["/v1/files"]
    responses_bodies = [
        {"input": "More.", "previous_response_id": response_id},
        {"input": "More.", "conversation": ids_by_path["/v1/conversations"][0]},
        {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": user_file_id}]}]},
    ]
    chat_bodies = [{"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": user_file_id}}]}]}]
    messages_bodies = [{"max_tokens": 99, "messages": make_document_messages(user_file_id)}]
    return {
        "/v1/responses": [*responses_bodies, *(body | {"background": True} for body in responses_bodies)],
        "/v1/responses/input_tokens": responses_bodies,
        "/v1/responses/compact": responses_bodies,
        "/v1/chat/completions": chat_bodies,
        "/tokenize": chat_bodies,
        "/v1/messages": messages_bodies,
        "/v1/messages/count_tokens": messages_bodies,
        "/v1/batches": [{"input_file_id": batch_file_id, "endpoint": "/v1/responses", "completion_window": "24h"}],
    }


def make_requests_with_ids(method, path, ids_by_path, *, item_id, model):
    """Return (URL, body) pairs for the route `method` `path` that refer to the resources in `ids_by_path`."""
    if "{" in path:
        path = path.replace("{item_id}", item_id)
        urls = [re.sub("{.*}", resource_id, path) for resource_id in ids_by_path[path.partition("/{")[0]]]
        queries = ("", "?stream=true") if path == "/v1/responses/{response_id}" else ("",)
        return [(url + query, None) for url in urls for query in queries]
    assert method == "POST"
    model_field = {"model": model} if path in API_ROUTES else {}
    return [(path, body | model_field) for body in make_bodies_with_ids(ids_by_path)[path]]


def test_routes_except_health_return_401_when_key_is_missing_or_wrong(stack):
    for method, path in list_routes(stack):
        for headers in (
            {},
            make_auth_headers("not-a-key"),
            {"x-api-key": ""},
            make_auth_headers(f"alice:{ALICE_KEY}"),
            {"authorization": ALICE_KEY},
        ):
            http_response = stack.http.request(method, re.sub("{.*}", "x", path), headers=headers)
            assert http_response.status_code == (200 if path in UNAUTHENTICATED_PATHS else 401), (method, path, headers)


def test_openai_and_anthropic_sdks_authenticate_with_api_key(stack, engine):
    params = {"model": engine.name, "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]}
    assert stack.anthropic.with_options(api_key=ALICE_KEY).messages.create(**params).content[0].text == "Hello there."
    assert NON_STREAMING.send_prompt(make_client(stack, ALICE_KEY), engine.name).content == "Hello there."
    with pytest.raises(anthropic.AuthenticationError):
        stack.anthropic.messages.create(**params)
    with pytest.raises(openai.AuthenticationError):
        NON_STREAMING.send_prompt(stack.client, engine.name)


def test_routes_deny_access_to_other_tenant_resources(stack, engine):
    engine.set_response([RepeatForever(interval_s=0.5)], prompt_contains="endless")
    ids_by_path = create_alice_resources(stack, engine.name)
    (item,) = make_client(stack, ALICE_KEY).conversations.items.list(ids_by_path["/v1/conversations"][0])
    all_ids = [resource_id for resource_ids in ids_by_path.values() for resource_id in resource_ids]
    for method, path in sorted(list_routes(stack) - ROUTES_WITHOUT_IDS - LIST_ROUTES - ROUTES_WITH_IDS_IN_BATCH_LINES):
        for url, body in make_requests_with_ids(method, path, ids_by_path, item_id=item.id, model=engine.name):
            if body or method == "GET":  # Warms the caches, and verifies that the request is valid with Alice's key.
                with stack.http.stream(method, url, json=body, headers=make_auth_headers(ALICE_KEY)) as http_response:
                    assert http_response.status_code in ((200,) if body else (200, 400)), (url, http_response.read())
            http_response = stack.http.request(
                method, url, json=body or UPDATE_BODIES.get(path), headers=make_auth_headers(EVE_KEY)
            )
            assert http_response.status_code in ((400, 404) if body else (404,)), (method, url, http_response.text)
            assert PRIVATE_TEXT not in http_response.text
    for _, path in LIST_ROUTES:
        for query in ("", *(f"?after={resource_id}" for resource_id in ids_by_path[path])):
            entries = stack.http.get(path + query, headers=make_auth_headers(EVE_KEY)).json().get("data", [])
            assert not {entry["id"] for entry in entries} & {*all_ids}

    for path, resource_ids in ids_by_path.items():
        for resource_id in resource_ids:
            http_response = stack.http.get(f"{path}/{resource_id}", headers=make_auth_headers(ALICE_SECOND_KEY))
            assert http_response.status_code == 200
            resource = http_response.json()
            assert not (resource.get("status") or resource.get("processing_status", "")).startswith("cancel")


def test_item_reference_is_rejected_for_other_tenant_item(stack, engine):
    item = make_client(stack, ALICE_KEY).responses.create(model=engine.name, input="Hi").output[0]
    items = [{"role": "user", "content": "Hi"}, {"type": "item_reference", "id": item.id}]
    body = {"model": engine.name, "input": [*items, {"role": "user", "content": "More."}]}
    make_client(stack, ALICE_KEY).responses.create(**body)
    with pytest.raises((openai.BadRequestError, openai.NotFoundError)):
        make_client(stack, EVE_KEY).responses.create(**body)


def test_websocket_requires_key_and_rejects_other_tenant_response(stack, engine):
    url = f"ws://127.0.0.1:{stack.port}/v1/responses"
    first_response = make_client(stack, ALICE_KEY).responses.create(model=engine.name, input=PRIVATE_TEXT)
    with pytest.raises(InvalidStatus, match="401"):
        connect(url, proxy=None)
    create_event = {
        "type": "response.create",
        "model": engine.name,
        "input": "More.",
        "previous_response_id": first_response.id,
    }
    for key, expected_event_type in ((ALICE_KEY, "response.created"), (EVE_KEY, "error")):
        with connect(url, additional_headers=make_auth_headers(key), proxy=None, max_queue=None) as socket:
            socket.send(json.dumps(create_event))
            assert json.loads(socket.recv())["type"] == expected_event_type


def test_batch_lines_cannot_access_other_tenant_resources(stack, engine):
    alice_client = make_client(stack, ALICE_KEY)
    eve_client = make_client(stack, EVE_KEY)
    user_file = alice_client.files.create(file=("note.txt", PRIVATE_TEXT.encode()), purpose="user_data")
    body = {"model": engine.name, "input": "More."}
    body["previous_response_id"] = alice_client.responses.create(model=engine.name, input=PRIVATE_TEXT).id
    alice_client.responses.create(**body)

    batches = stack.anthropic.with_options(api_key=EVE_KEY).messages.batches
    params = {"model": engine.name, "max_tokens": 99, "messages": make_document_messages(user_file.id)}
    anthropic_batch = batches.create(requests=[{"custom_id": "request-1", "params": params}])
    batch_line = json.dumps({"custom_id": "request-1", "method": "POST", "url": "/v1/responses", "body": body})
    batch_file = eve_client.files.create(file=("lines.jsonl", batch_line.encode()), purpose="batch")
    openai_batch = eve_client.batches.create(
        input_file_id=batch_file.id, endpoint="/v1/responses", completion_window="24h"
    )

    wait_until(lambda: batches.retrieve(anthropic_batch.id).processing_status == "ended", "the batch to end")
    wait_until(
        lambda: eve_client.batches.retrieve(openai_batch.id).status in ("completed", "failed"), "the batch to end"
    )
    assert batches.retrieve(anthropic_batch.id).request_counts.errored == 1
    assert eve_client.batches.retrieve(openai_batch.id).request_counts.completed == 0


def test_concurrency_limit_applies_per_tenant_across_ingresses(stack, second_ingress, engine):
    def get_second_ingress_status():
        body = NON_STREAMING.build_body(engine.name)
        headers = make_auth_headers(CONCURRENCY_LIMITED_KEY)
        return second_ingress.http.post(NON_STREAMING.path, json=body, headers=headers).status_code

    engine.set_response(["One", Latch()], prompt_contains="blocked")
    with STREAMING.send_request(make_client(stack, CONCURRENCY_LIMITED_KEY), engine.name, "blocked"):
        with pytest.raises(openai.RateLimitError):
            NON_STREAMING.send_prompt(make_client(stack, CONCURRENCY_LIMITED_KEY), engine.name)
        wait_until(lambda: get_second_ingress_status() == 429, "the second ingress to return 429")
        NON_STREAMING.send_prompt(make_client(stack, ALICE_KEY), engine.name)
    wait_until(lambda: get_second_ingress_status() == 200, "the concurrency slot to be released")


def test_rate_limit_applies_across_ingresses_and_sets_retry_after(stack, second_ingress, engine):
    def post_chat(server):
        body = NON_STREAMING.build_body(engine.name)
        return server.http.post(NON_STREAMING.path, json=body, headers=make_auth_headers(RATE_LIMITED_KEY))

    assert [post_chat(stack).status_code, post_chat(stack).status_code] == [200, 200]
    rejected_response = post_chat(stack)
    assert_error_response(rejected_response, 429)
    assert 1 < int(rejected_response.headers["retry-after"]) <= 30
    run_tokenbus("status", "--data-dir", stack.data_dir)  # Takes one heartbeat interval, so the usage propagates.
    assert_error_response(post_chat(second_ingress), 429)


def test_logs_are_json_with_request_id_and_omit_prompts_and_keys(stack, engine):
    engine.set_response(PRIVATE_TEXT)
    response = make_client(stack, ALICE_KEY).responses.create(
        model=engine.name, input=PRIVATE_TEXT, instructions=PRIVATE_TEXT
    )
    for body in (
        {"model": PRIVATE_TEXT, "input": PRIVATE_TEXT},
        {"model": engine.name, "input": [{"type": PRIVATE_TEXT}]},
    ):
        stack.http.post("/v1/responses", json=body, headers=make_auth_headers(ALICE_KEY))
    stack.http.get("/v1/models", headers=make_auth_headers("key-of-nobody"))

    password = stack.broker_url.partition("@")[0].rpartition(":")[2]
    assert not re.search(f"{PRIVATE_TEXT}|key-of|{password}", stack.log)
    banner_prefixes = ("tokenbus serves", " ")
    log_lines = [
        log_line for log_line in stack.log.splitlines() if log_line and not log_line.startswith(banner_prefixes)
    ]
    records = [json.loads(log_line) for log_line in log_lines]
    assert all(record.keys() >= {"time", "level", "role", "message"} for record in records)
    assert response.id in {record.get("request_id") for record in records}


@pytest.mark.parametrize("command", ["up", "ingress"])
def test_non_loopback_host_requires_api_key(command, stack, engine):
    env = {"TOKENBUS_NATS": stack.broker_url, "TOKENBUS_BACKEND": engine.url}
    result = run_tokenbus(command, "--host", "0.0.0.0", "--port", find_free_port(), env=env)
    assert result.returncode and "--allow-no-keys" in result.stdout


def test_ingress_rejects_key_shared_by_two_tenants():
    result = run_tokenbus("ingress", "--api-key", f"alice:{ALICE_KEY}", "--api-key", f"eve:{ALICE_KEY}")
    assert "two tenants" in result.stdout and ALICE_KEY not in result.stdout


def test_batch_command_accepts_key_with_tenant_prefix(stack, tmp_path):
    input_path = tmp_path / "in.jsonl"
    input_path.write_text('{"input": "Hi"}')
    result = run_tokenbus("batch", input_path, "--url", stack.url, "--api-key", f"alice:{ALICE_KEY}")
    assert result.returncode == 0 and "1 succeeded" in result.stdout


def test_metrics_key_reads_metrics_but_cannot_generate_or_upload(stack):
    headers = make_auth_headers(METRICS_KEY)
    assert stack.http.get("/metrics", headers=headers).status_code == 200
    for path in ("/v1/responses", "/v1/files"):
        assert_error_response(stack.http.post(path, headers=headers), 401)
