"""MCP calls run at most once, in one session per response, on the servers of the caller's tenant."""

import asyncio
import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor
from secrets import token_hex

import openai
import psutil
import pytest

from tests.integration.service.test_mcp import make_approval_response, script_tool_calls
from tests.integration.storage.test_stored_formats import open_connection
from tests.support.batches import create_batch, make_batch_file, wait_for_batch_end, wait_for_response_end
from tests.support.raw_http import assert_error_response
from tests.support.waiting import DEFAULT_TIMEOUT_S, wait_until
from tokenbus.service.background import BackgroundService
from tokenbus.storage.stores import Stores


def is_on_disk(stack, text):
    with contextlib.suppress(FileNotFoundError):  # The broker has removed a block during the search.
        return any(text.encode() in path.read_bytes() for path in stack.data_dir.rglob("*.blk"))
    return True


@pytest.mark.parametrize("store", [True, False])
def test_approval_runs_its_call_once_when_sent_repeatedly(create_valid_response, engine, mcp_server, store):
    script_tool_calls(engine, "buy")
    tools = [mcp_server.make_tool_spec(require_approval="always")]
    first_response = create_valid_response("Buy.", tools=tools)

    def send_approval(_=None):
        approval = make_approval_response(first_response.output[1])
        return create_valid_response([approval], previous_response_id=first_response.id, tools=tools, store=store)

    with ThreadPoolExecutor() as pool:
        responses = list(pool.map(send_approval, range(3)))
    assert "Bought." in [response.output[1].output for response in responses]
    repeated_call = send_approval().output[1]
    assert mcp_server.calls == ["buy"]
    assert repeated_call.output == "Bought." if store else "already used" in repeated_call.error.content


@pytest.mark.parametrize(
    ("first_headers", "retry_headers"),
    [({"x-stainless-retry-count": "0"}, {"x-stainless-retry-count": "1"}), ({"idempotency-key": "a"},) * 2],
)
@pytest.mark.parametrize("background", [False, True])
def test_retried_request_does_not_repeat_call(stack, engine, mcp_server, first_headers, retry_headers, background):
    script_tool_calls(engine, "buy")
    body = {
        "model": engine.name,
        "input": token_hex(),
        "tools": [mcp_server.make_tool_spec()],
        "background": background,
    }
    first_id = stack.http.post("/v1/responses", json=body, headers=first_headers).json()["id"]
    retry = stack.http.post("/v1/responses", json=body, headers=retry_headers)
    if background:
        assert retry.json()["id"] == first_id
        wait_for_response_end(stack.client, stack.client.responses.retrieve(first_id))
    else:
        error = assert_error_response(retry, 500)
        assert (error["code"], first_id in error["message"]) == ("failed_after_tool_call", True)
    assert mcp_server.calls == ["buy"]
    stack.http.post("/v1/responses", json=body | {"background": False}).raise_for_status()
    assert mcp_server.calls == ["buy", "buy"]


def test_response_uses_one_session(create_valid_response, engine, mcp_server):
    script_tool_calls(engine, "price", "buy")
    create_valid_response("Buy.", tools=[mcp_server.make_tool_spec()])
    assert mcp_server.methods == ["server/discover", "tools/list", "tools/call", "tools/call"]


@pytest.mark.parametrize("background", [False, True])
def test_tenant_server_is_rejected_for_other_tenants(client, other_tenant_client, engine, mcp_server, background):
    request = {"model": engine.name, "input": "Hi", "background": background}
    for fields in ({}, {"server_url": f"{mcp_server.url}?key=other"}):
        with pytest.raises(openai.BadRequestError, match="not configured"):
            client.responses.create(tools=[{"type": "mcp", "server_label": "private", **fields}], **request)
    assert mcp_server.requests == []
    response = other_tenant_client.responses.create(tools=[{"type": "mcp", "server_label": "private"}], **request)
    assert wait_for_response_end(other_tenant_client, response).output[0].tools


def test_http_status_of_server_reaches_client(create_valid_response, post, engine, mcp_server):
    script_tool_calls(engine, "buy")
    mcp_server.error_statuses["tools/call"] = 401
    error = create_valid_response("Buy.", tools=[mcp_server.make_tool_spec()]).output[1].error
    assert (error.type, error.code) == ("http_error", 401)
    mcp_server.error_statuses["tools/list"] = 403
    http_response = post("/v1/responses", input="Buy.", tools=[mcp_server.make_tool_spec()])
    assert "HTTP status 403" in assert_error_response(http_response, 424)["message"]


def test_defer_loading_is_rejected_by_name(post, mcp_server):
    http_response = post("/v1/responses", input="Hi", tools=[mcp_server.make_tool_spec(defer_loading=True)])
    assert assert_error_response(http_response, 400)["param"] == "tools[0].defer_loading"


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_credentials_leave_the_disk_when_job_ends(create_valid_response, stack, engine, mcp_server, is_cancelled):
    script_tool_calls(engine, "buy", *(["hang"] if is_cancelled else []))
    secret = token_hex()
    response = create_valid_response("Buy.", tools=[mcp_server.make_tool_spec(authorization=secret)], background=True)
    if is_cancelled:
        wait_until(lambda: "hang" in mcp_server.calls, "the call to start")
        assert is_on_disk(stack, secret)
        response = stack.client.responses.cancel(response.id)
        assert response.output[1].output == "Bought."
        assert response.usage.output_tokens
    wait_for_response_end(stack.client, response)
    wait_until(lambda: not is_on_disk(stack, secret), "the secret to be erased")


def test_credentials_leave_the_disk_with_input_file_of_ended_batch(stack, client, engine, mcp_server):
    secret = token_hex()
    body = {"model": engine.name, "input": "Hi", "tools": [mcp_server.make_tool_spec(authorization=secret)]}
    batch = wait_for_batch_end(client, create_batch(client, make_batch_file([body])))
    client.files.delete(batch.input_file_id)
    wait_until(lambda: not is_on_disk(stack, secret), "the secret to be erased")


def test_jobs_worker_records_result_of_running_call_after_sigterm(create_valid_response, stack, engine, mcp_server):
    script_tool_calls(engine, "hang", "buy")
    response = create_valid_response("Go.", tools=[mcp_server.make_tool_spec()], background=True)
    wait_until(lambda: mcp_server.calls, "the call to start")
    jobs_worker = stack.find_process("jobs")
    jobs_worker.send_signal(signal.SIGTERM)
    with pytest.raises(psutil.TimeoutExpired):
        jobs_worker.wait(timeout=0.5)
    mcp_server.is_hang_released = True
    jobs_worker.wait(timeout=DEFAULT_TIMEOUT_S)

    async def read_steps():
        async with open_connection(stack.broker_url) as connection:
            service = BackgroundService(connection, Stores(connection, retention_s=None))
            return [step async for step in service.open_step_journal("first", response.id).read_new_entries()]

    last_step = asyncio.run(read_steps())[-1]
    assert (last_step.mcp_result.output, mcp_server.calls) == ("Released.", ["hang"])
    stack.client.responses.cancel(response.id)
