"""OpenAI's Batches and Anthropic's Message Batches."""

import codecs
import gzip
import random

import anthropic
import grpc
import openai
import pytest

from tests.support.batches import (
    count_queued_jobs,
    create_batch,
    get_batch_results,
    get_result_text,
    make_batch_file,
    make_request_bodies,
    poll_batch,
    wait_for_batch_end,
)
from tests.support.prefix_cache import PrefixCache
from tests.support.script import Fail, Latch, Pause
from tests.support.stack import create_worker
from tests.support.stack_options import ENGINE_CAPACITY, MAX_BATCH_LINES
from tests.support.waiting import wait_until

USER_MESSAGES = [{"role": "user", "content": "Hi"}]
TWO_LINE_FILE = make_batch_file(make_request_bodies(2, "Grüße 🦉\u2028"))
FIRST_LINE, SECOND_LINE = TWO_LINE_FILE.splitlines(keepends=True)
BATCH_CAPACITY = ENGINE_CAPACITY - ENGINE_CAPACITY // 8  # One eighth is reserved for interactive requests.


@pytest.mark.parametrize(
    ("endpoint", "body", "object_type"),
    [
        ("/v1/responses", {"input": "Hi", "stream": True}, "response"),
        ("/v1/chat/completions", {"messages": USER_MESSAGES, "n": 2}, "chat.completion"),
        ("/v1/completions", {"prompt": "Hi"}, "text_completion"),
        ("/v1/embeddings", {"input": ["Hi", "Ho"]}, "list"),
    ],
)
def test_batch_completes_on_each_endpoint_when_some_lines_fail(client, endpoint, body, object_type):
    valid_body = {"model": "scripted", **body}
    file_content = make_batch_file(
        [valid_body, {"model": "scripted"}, {**valid_body, "model": "other"}, None, valid_body], endpoint
    )
    created_batch = create_batch(client, file_content, endpoint, metadata={"run": "7"})
    batch = wait_for_batch_end(client, created_batch)
    assert (created_batch.status, batch.status, batch.metadata) == ("validating", "completed", {"run": "7"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.request_counts.to_dict() == {"total": 5, "completed": 2, "failed": 3}
    responses = [entry["response"] for entry in get_batch_results(client, batch)]
    assert [response["status_code"] for response in responses] == [200, 400, 404, 400, 200]
    assert responses[0]["body"]["object"] == object_type
    assert batch.usage.total_tokens == 2 * responses[0]["body"]["usage"]["total_tokens"]
    assert len(client.files.content(batch.error_file_id).content.splitlines()) == 3
    assert next(iter(client.batches.list(limit=1))) == batch
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(batch.id)


def test_batch_line_accepts_reasoning_and_tool_items(client):
    items = [
        *USER_MESSAGES,
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "function_call", "call_id": "call_1", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_1", "output": "found"},
    ]
    batch = create_batch(client, make_batch_file([{"model": "scripted", "input": items}]))
    assert wait_for_batch_end(client, batch).request_counts.completed == 1


def test_batch_accepts_gzip_bom_crlf_and_blank_lines(client, engine):
    file_content = codecs.BOM_UTF8 + b"\r\n" + FIRST_LINE.replace(b"\n", b"\r\n \r\n") + SECOND_LINE.rstrip()
    batch = wait_for_batch_end(client, create_batch(client, gzip.compress(file_content)))
    assert [get_result_text(entry) for entry in get_batch_results(client, batch)] == ["Hello there."] * 2
    assert all("Grüße 🦉\u2028" in request.prompt for request in engine.requests)


@pytest.mark.parametrize(
    ("file_content", "line_number", "cause"),
    [
        (gzip.compress(b" " * 6 * 2**20), None, "larger than 4 MiB"),
        (b"[" + FIRST_LINE + b"," + SECOND_LINE + b"]", 1, "JSON array"),
        (TWO_LINE_FILE + b"\n" + FIRST_LINE, 4, "duplicate of the one on line 1"),
        (FIRST_LINE + SECOND_LINE[:-5], 2, "not valid JSON"),
        (FIRST_LINE + SECOND_LINE.replace("ü".encode(), b"\xfc"), 2, "not UTF-8"),
        (b'{"body": {}}', 1, "custom_id"),
        (make_batch_file(make_request_bodies(1), "/v1/embeddings"), 1, "endpoint"),
        (make_batch_file(make_request_bodies(MAX_BATCH_LINES + 1)), MAX_BATCH_LINES + 1, "lines at most"),
        (b"\n", None, "no lines"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_batch_fails_with_line_number_and_cause_when_file_is_malformed(
    client, engine, file_content, line_number, cause
):
    batch = wait_for_batch_end(client, create_batch(client, file_content))
    (error,) = batch.errors.data
    assert (batch.status, error.line, engine.requests) == ("failed", line_number, [])
    assert cause in error.message


@pytest.mark.parametrize(("window", "status"), [("24h", "cancelled"), ("3s", "expired")])
def test_cancelled_or_expired_batch_has_result_for_each_line(stack, client, engine, window, status):
    engine.set_response([Latch()], prompt_contains="slow")
    batch = create_batch(
        client, make_batch_file(make_request_bodies(5) + make_request_bodies(3, "slow")), window=window
    )
    wait_until(lambda: poll_batch(client, batch).request_counts.completed == 5, "five lines to complete")
    if status == "cancelled":
        assert client.batches.cancel(batch.id).status == "cancelling"
    batch = wait_for_batch_end(client, batch)
    assert (batch.status, batch.request_counts.failed) == (status, 3)
    codes = [None if entry["error"] is None else entry["error"]["code"] for entry in get_batch_results(client, batch)]
    assert codes == [None] * 5 + [f"batch_{status}"] * 3
    engine.wait_until_idle()
    wait_until(lambda: not count_queued_jobs(stack), "the queue to be empty")


def test_batch_line_is_retried_while_engine_is_overloaded(client, engine):
    engine.set_response([Fail(grpc.StatusCode.RESOURCE_EXHAUSTED, times=7), "Recovered."])
    batch = create_batch(client, make_batch_file(make_request_bodies(1)))
    (entry,) = get_batch_results(client, wait_for_batch_end(client, batch))
    assert get_result_text(entry) == "Recovered."


def test_batch_groups_lines_with_shared_prefix(client, engine, model):
    shared_prefixes = [model.make_filler_text(7000, seed) for seed in range(20)]
    bodies = [
        {**body, "instructions": shared_prefixes[index % 20]} for index, body in enumerate(make_request_bodies(400))
    ]
    random.Random(1).shuffle(bodies)
    wait_for_batch_end(client, create_batch(client, make_batch_file(bodies)))

    def count_uncached_tokens(prompts):
        return sum(map(PrefixCache(3 * len(prompts[0])).insert_prompt, prompts))

    file_order_prompts = [model.encode(body["instructions"]) for body in bodies]
    assert (
        count_uncached_tokens([request.prompt_ids for request in engine.requests])
        < count_uncached_tokens(file_order_prompts) / 3
    )


def test_scheduler_reserves_interactive_capacity_and_interleaves_batches(
    stack, client, create_response, engine, enter_context, tmp_path
):
    extra_worker_arguments = [
        ("jobs",),
        *[("dispatch", "--backend", engine.url, "--engine-capacity", ENGINE_CAPACITY)] * 2,
    ]
    for index, arguments in enumerate(extra_worker_arguments):
        enter_context(create_worker(tmp_path / str(index), stack.broker_url, *arguments))
    latch = Latch()
    engine.set_response([latch, Pause(1), "Done."], prompt_contains="large")
    large_batch = create_batch(client, make_batch_file(make_request_bodies(MAX_BATCH_LINES, "large")))
    engine.wait_until_running(BATCH_CAPACITY)
    assert create_response("Hi").output_text == "Hello there."
    assert len(engine.requests) == BATCH_CAPACITY + 1
    latch.release()

    small_batch = create_batch(client, make_batch_file(make_request_bodies(3)))
    assert wait_for_batch_end(client, small_batch).status == "completed"
    assert client.batches.cancel(large_batch.id).request_counts.completed < MAX_BATCH_LINES / 2
    get_batch_results(client, wait_for_batch_end(client, large_batch))


def test_message_batch_is_created_cancelled_and_deleted(stack, engine):
    batches = stack.anthropic.messages.batches
    engine.set_response([Latch()], prompt_contains="never")
    params = {"model": engine.name, "max_tokens": 20, "messages": USER_MESSAGES}
    params_by_result_type = {
        "succeeded": params,
        "errored": {**params, "max_tokens": -1},
        "canceled": {**params, "system": "never"},
    }
    requests = [
        {"custom_id": result_type, "params": line_params} for result_type, line_params in params_by_result_type.items()
    ]
    with pytest.raises(anthropic.BadRequestError, match="duplicate"):
        batches.create(requests=requests * 2)
    batch = batches.create(requests=requests)
    assert (batch.processing_status, batch.request_counts.processing) == ("in_progress", 3)
    wait_until(lambda: batches.retrieve(batch.id).request_counts.processing == 1, "two lines to end")
    with pytest.raises(anthropic.BadRequestError):
        batches.delete(batch.id)
    assert batches.cancel(batch.id).processing_status == "canceling"
    wait_until(lambda: batches.retrieve(batch.id).processing_status == "ended", "the batch to end")

    results_by_id = {entry.custom_id: entry.result for entry in batches.results(batch.id)}
    assert {name: result.type for name, result in results_by_id.items()} == {
        result_type: result_type for result_type in params_by_result_type
    }
    assert results_by_id["succeeded"].message.content[0].text == "Hello there."
    assert results_by_id["errored"].error.error.type == "invalid_request_error"
    assert [listed_batch.id for listed_batch in batches.list()] == [batch.id]
    batches.delete(batch.id)
    assert not list(batches.list())
