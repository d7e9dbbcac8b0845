"""A client disconnect aborts the engine request."""

import time

import pytest

from tests.support.api_variants import STREAMING_VARIANTS
from tests.support.raw_http import post_without_reading
from tests.support.script import Latch, RepeatForever


def test_disconnect_aborts_engine_request_during_generation(stack, api_variant, engine):
    latch = Latch()
    latch.release()
    engine.set_response(["Once upon", latch, RepeatForever()])
    with post_without_reading(stack.port, api_variant.path, api_variant.build_body(engine.name)):
        latch.wait_until_reached()
    engine.wait_until_idle()
    assert len(engine.requests) == 1


def test_disconnect_aborts_engine_request_before_first_token(stack, api_variant, engine):
    engine.set_response([Latch()])
    with post_without_reading(stack.port, api_variant.path, api_variant.build_body(engine.name)):
        engine.wait_until_running()
    engine.wait_until_idle()
    assert engine.last_request.output_ids == []


@pytest.mark.parametrize("api_variant", STREAMING_VARIANTS, ids=str)
def test_disconnect_aborts_engine_request_when_stream_is_idle(api_variant, client, engine):
    engine.set_response(["Once upon", Latch()])
    with api_variant.send_request(client, engine.name) as stream:
        next(event for event in stream if api_variant.get_content_delta(event))
    engine.wait_until_idle()


def test_disconnect_leaves_engine_idle_when_request_awaits_preprocess(stack, api_variant, send_prompt, engine):
    engine.set_response([Latch()], prompt_contains="abandoned")
    preprocess_worker = stack.find_process("preprocess")
    preprocess_worker.suspend()
    try:
        with post_without_reading(stack.port, api_variant.path, api_variant.build_body(engine.name, "abandoned")):
            time.sleep(0.1)
        time.sleep(0.1)
    finally:
        preprocess_worker.resume()
    # This request follows the abandoned one through every worker.
    assert send_prompt().content == "Hello there."
    engine.wait_until_idle()


def test_disconnect_does_not_affect_other_client(stack, client, engine):
    api_variant = STREAMING_VARIANTS[0]
    latch = Latch()
    engine.set_response(["Once", latch, " upon a time"])
    connected_stream = api_variant.send_request(client, engine.name)
    with post_without_reading(stack.port, api_variant.path, api_variant.build_body(engine.name)):
        engine.wait_until_running(2)
    latch.release()
    assert api_variant.normalize_response(list(connected_stream)).content == "Once upon a time"
