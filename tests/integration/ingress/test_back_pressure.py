"""Slow readers and large requests cannot exhaust an ingress's memory."""

import contextlib
import http.client

import pytest

from tests.support.api_variants import API_VARIANTS, CHAT_PATH, STREAMING_VARIANTS
from tests.support.mock_vllm import MockVllmEngine
from tests.support.raw_http import assert_error_response, post_without_reading
from tests.support.script import Latch, RepeatForever
from tests.support.stack import Stack
from tests.support.waiting import wait_until

MIB = 2**20
# One token of the test model, so that a stream grows quickly at little cost.
LONG_TOKEN_TEXT = "-" * 64


@pytest.fixture(scope="module")
def shared_stack(model, tmp_path_factory):
    options = ("--stream-buffer-mb", 1, "--memory-budget-mb", 8)
    with MockVllmEngine(model) as engine, Stack(tmp_path_factory.mktemp("stack"), engine, options=options) as stack:
        yield stack


@pytest.mark.parametrize("api_variant", STREAMING_VARIANTS, ids=str)
def test_stalled_client_is_disconnected_without_blocking_others(stack, api_variant, send_prompt, engine):
    engine.set_response([RepeatForever(LONG_TOKEN_TEXT * 500)], prompt_contains="slow")
    with post_without_reading(stack.port, api_variant.path, api_variant.build_body(engine.name, "slow")) as connection:
        engine.wait_until_running()
        (stalled_request,) = engine.requests
        wait_until(
            lambda: send_prompt().content == "Hello there." and not stalled_request.is_running,
            "the generation to be cancelled",
        )
        assert stalled_request.finish_reason != "length"

        response = http.client.HTTPResponse(connection)
        response.begin()
        try:
            received_body = response.read()
        except http.client.IncompleteRead as error:
            received_body = error.partial
    assert b'"response.completed"' not in received_body
    assert b'"finish_reason":"stop"' not in received_body


@pytest.mark.parametrize("api_variant", STREAMING_VARIANTS, ids=str)
def test_stream_may_exceed_buffer_size_when_client_reads(api_variant, client, engine):
    latches = [Latch() for _ in range(12)]
    chunk_text = LONG_TOKEN_TEXT * 2000
    engine.set_response([step for latch in latches for step in (chunk_text, latch)])
    events = []
    received_length = 0
    for event in api_variant.send_request(client, engine.name):
        events.append(event)
        received_length += len(api_variant.get_content_delta(event))
        for latch in latches[: received_length // len(chunk_text)]:
            latch.release()
    assert api_variant.normalize_response(events).content == chunk_text * len(latches)


def test_ingress_returns_429_while_memory_budget_is_exhausted(stack, engine):
    body = API_VARIANTS[0].build_body(engine.name, LONG_TOKEN_TEXT * (3 * MIB // len(LONG_TOKEN_TEXT)))
    engine.set_response([Latch()])
    with contextlib.ExitStack() as connections:
        for running_count in (1, 2):
            connections.enter_context(post_without_reading(stack.port, CHAT_PATH, body))
            engine.wait_until_running(running_count)
        engine.set_response("Hello there.")
        response = stack.http.post(CHAT_PATH, json=body)
        assert_error_response(response, 429)
        assert int(response.headers["retry-after"]) > 0
    engine.wait_until_idle()
    for _ in range(4):
        assert stack.http.post(CHAT_PATH, json=body).status_code == 200
