"""A request resumes without lost or duplicated output when a process that serves it is killed."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.api_variants import API_VARIANTS, RESPONSES_PATH, STREAMING_VARIANTS, ApiVariant
from tests.support.mock_vllm import MockVllmEngine
from tests.support.raw_http import assert_error_response, parse_sse_events, post_without_reading
from tests.support.script import Fail, Latch, RepeatForever
from tests.support.stack import BROKER_PROCESS, WORKER_ROLES, Stack

STOP_STRINGS = ["###"]


@pytest.fixture(scope="module")
def shared_stack(model, tmp_path_factory):
    with MockVllmEngine(model) as engine, Stack(tmp_path_factory.mktemp("stack"), engine) as stack:
        yield stack


def read_until_content(api_variant, stream):
    events = [next(stream)]
    while not api_variant.get_content_delta(events[-1]):
        events.append(next(stream))
    return events


@pytest.mark.parametrize("killed_process", [*WORKER_ROLES, BROKER_PROCESS, "engine"])
def test_in_flight_requests_complete_when_process_is_killed(killed_process, stack, client, engine, model):
    latch = Latch()
    emoji_ids = model.encode_bytes("🦉".encode())
    # At the latch, the postprocess worker has buffered a partial stop string and an incomplete UTF-8 sequence.
    ids_before_latch = model.encode("<think>hm</think>One two #") + emoji_ids[:2]
    ids_after_latch = emoji_ids[2:] + model.encode(" three four")
    engine.set_response([ids_before_latch, latch, ids_after_latch])
    with ThreadPoolExecutor() as pool:
        response_futures = [
            pool.submit(api_variant.send_prompt, client, engine.name, stop=STOP_STRINGS)
            for api_variant in API_VARIANTS
            if not api_variant.stream
        ]
        streams = {
            api_variant: api_variant.send_request(client, engine.name, stop=STOP_STRINGS)
            for api_variant in STREAMING_VARIANTS
        }
        events = {api_variant: read_until_content(api_variant, stream) for api_variant, stream in streams.items()}
        engine.wait_until_running(len(API_VARIANTS))
        prompt_tokens = len(engine.last_request.prompt_ids)

        if killed_process == "engine":
            engine.stop()
            engine.start()
        else:
            stack.kill_role(killed_process)
        latch.release()

        for api_variant, stream in streams.items():
            events[api_variant] += stream
        results = [api_variant.normalize_response(events[api_variant]) for api_variant in STREAMING_VARIANTS]
        results += [future.result() for future in response_futures]

    completion_tokens = len(ids_before_latch + ids_after_latch) + 1  # Includes the EOS token.
    for result in results:
        assert (result.reasoning, result.content, result.finish_reason) == ("hm", "One two #🦉 three four", "stop")
        assert (result.prompt_tokens, result.completion_tokens) == (prompt_tokens, completion_tokens)
    if killed_process == "postprocess":
        assert len(engine.requests) == len(API_VARIANTS), "An engine call was repeated."
    response = events[ApiVariant(RESPONSES_PATH, stream=True)][-1].response
    assert client.responses.retrieve(response.id) == response
    engine.wait_until_idle()


def test_constrained_stream_keeps_its_engine_call_when_postprocess_is_killed(stack, client, engine):
    latch = Latch()
    engine.set_response(['<think>hm</think>{"a":', latch, " 1}"])
    api_variant = STREAMING_VARIANTS[0]
    stream = api_variant.send_request(client, engine.name, response_format={"type": "json_object"}, logprobs=True)
    events = read_until_content(api_variant, stream)
    stack.kill_role("postprocess")
    latch.release()
    assert api_variant.normalize_response([*events, *stream]).content == '{"a": 1}'
    assert len(engine.requests) == 1


def test_request_completes_when_its_preprocess_worker_is_killed(stack, create_response, engine):
    first_response = create_response("first question")
    stack.find_process("preprocess").suspend()
    with ThreadPoolExecutor() as pool:
        response_future = pool.submit(create_response, "second question", after=first_response)
        with pytest.raises(TimeoutError):
            response_future.result(timeout=0.2)
        stack.kill_role("preprocess")
        assert response_future.result().output_text == "Hello there."
    assert "first question" in engine.last_request.prompt


@pytest.mark.parametrize("api_variant", STREAMING_VARIANTS, ids=str)
def test_retry_resumes_from_delivered_tokens_with_remaining_limit(api_variant, client, engine, model):
    latch = Latch()
    engine.set_response(["One two", latch, Fail(grpc.StatusCode.UNAVAILABLE, times=1), " three four five six"])
    stream = api_variant.send_request(client, engine.name, output_limit=4)
    events = read_until_content(api_variant, stream)
    latch.release()
    result = api_variant.normalize_response([*events, *stream])
    assert (result.content, result.finish_reason, result.completion_tokens) == ("One two three four", "length", 4)
    first_attempt, second_attempt = engine.requests
    assert second_attempt.prompt_ids == first_attempt.prompt_ids + model.encode("One two")
    assert second_attempt.sampling.max_tokens == 2
    assert second_attempt.message.request_id != first_attempt.message.request_id


def test_request_returns_error_when_engine_always_fails(stack, engine):
    engine.set_response([Fail(grpc.StatusCode.INTERNAL)])
    response = stack.http.post(RESPONSES_PATH, json={"model": engine.name, "input": "Hi", "stream": True})
    assert response.status_code >= 500
    assert_error_response(response, response.status_code)


def test_stream_ends_with_error_when_retries_fail(stack, client, engine):
    latch = Latch()
    engine.set_response(["One two", latch, Fail(grpc.StatusCode.INTERNAL, "out of memory")])
    streams = [api_variant.send_request(client, engine.name) for api_variant in STREAMING_VARIANTS]
    body = {"model": engine.name, "input": "Hi", "stream": True}
    with stack.http.stream("POST", RESPONSES_PATH, json=body) as raw_response:
        latch.release()
        raw_response.read()
    for stream in streams:
        with pytest.raises(openai.APIError, match="out of memory"):
            list(stream)
    event_adapter = TypeAdapter(ResponseStreamEvent)
    events = [event_adapter.validate_json(data, strict=True) for _, data in parse_sse_events(raw_response)[:-1]]
    assert [event.type for event in events[-2:]] == ["error", "response.failed"]
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_engine_requests_abort_and_service_resumes_when_ingress_is_killed(stack, create_response, engine):
    engine.set_response([RepeatForever()], prompt_contains="generating")
    engine.set_response([Latch()], prompt_contains="blocked")
    api_variant = STREAMING_VARIANTS[0]
    with (
        post_without_reading(stack.port, api_variant.path, api_variant.build_body(engine.name, "generating")),
        post_without_reading(stack.port, api_variant.path, api_variant.build_body(engine.name, "blocked")),
    ):
        engine.wait_until_running(2)
        stack.kill_role("ingress")
        engine.wait_until_idle()
    stack.wait_until_ready()
    assert create_response("Hi").output_text == "Hello there."
