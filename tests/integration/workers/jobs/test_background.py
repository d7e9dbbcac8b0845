"""Responses created with `background: true`."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest

from tests.support.batches import wait_for_response_end
from tests.support.mock_vllm import MockVllmEngine
from tests.support.script import Fail, Latch, RepeatForever
from tests.support.stack import Stack, create_ingress
from tests.support.waiting import wait_until

TEXT_DELTA_EVENT = "response.output_text.delta"
JSON_TEXT_OPTIONS = {"format": {"type": "json_schema", "name": "any", "strict": False, "schema": {"type": "object"}}}


def read_until_text_delta(stream):
    events = [next(stream)]
    while events[-1].type != TEXT_DELTA_EVENT:
        events.append(next(stream))
    return events


def assert_stream_complete(events, text):
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == TEXT_DELTA_EVENT) == text
    assert (events[-1].type, events[-1].response.output_text) == ("response.completed", text)


def test_background_response_is_queued_completed_and_continuable(client, create_response, engine):
    latch = Latch()
    engine.set_response([latch, "Done."])
    queued_response = create_response("red", background=True)
    assert (queued_response.status, queued_response.background, queued_response.output) == ("queued", True, [])
    latch.wait_until_reached()
    assert client.responses.retrieve(queued_response.id).status == "in_progress"
    latch.release()
    completed_response = wait_for_response_end(client, queued_response)
    assert (completed_response.status, completed_response.output_text) == ("completed", "Done.")
    assert client.responses.cancel(completed_response.id) == completed_response
    create_response("green", after=completed_response)
    assert "red" in engine.last_request.prompt and "Done." in engine.last_request.prompt


@pytest.mark.parametrize(
    "fields", [{"temperature": -1}, {"store": False}, {"input": [{"type": "item_reference", "id": "missing"}]}]
)
def test_invalid_background_request_is_rejected_synchronously(client, engine, fields):
    with pytest.raises(openai.BadRequestError):
        client.responses.create(**{"model": engine.name, "input": "Hi", "background": True, **fields})


def test_cancel_aborts_engine_request_and_ends_stream(client, create_response, engine):
    engine.set_response([RepeatForever()])
    stream = create_response("Hi", background=True, stream=True)
    response = read_until_text_delta(stream)[0].response
    assert client.responses.cancel(response.id).status == "cancelled"
    assert "response.completed" not in [event.type for event in stream]
    engine.wait_until_idle()
    assert client.responses.cancel(response.id).status == "cancelled"


def test_background_stream_survives_disconnect_and_resumes_on_any_ingress(
    stack, create_response, engine, enter_context, tmp_path
):
    second_ingress = enter_context(create_ingress(tmp_path, stack.broker_url))
    latch = Latch()
    engine.set_response(["One", latch, " two", " three"])
    with create_response("Hi", background=True, stream=True) as stream:
        events = read_until_text_delta(stream)
    second_ingress.wait_until_ready()
    response_id = events[0].response.id
    resumed_stream = second_ingress.client.responses.retrieve(
        response_id, stream=True, starting_after=events[-1].sequence_number
    )
    latch.release()
    events += resumed_stream
    assert_stream_complete(events, "One two three")
    assert [request.finish_reason for request in engine.requests] == ["stop"]
    for index in range(len(events)):
        replayed_stream = stack.client.responses.retrieve(response_id, stream=True, starting_after=index)
        assert list(replayed_stream) == events[index + 1 :]


def test_background_response_fails_when_engine_rejects_request(client, create_response, engine):
    engine.set_response([Fail(grpc.StatusCode.INVALID_ARGUMENT, "invalid sampling params")])
    failed_response = wait_for_response_end(client, create_response("Hi", background=True))
    assert failed_response.status == "failed" and "invalid sampling params" in failed_response.error.message


def test_background_response_resumes_after_worker_crash_unless_constrained_output_was_streamed(
    stack, client, create_response, engine, model
):
    latch = Latch()
    engine.set_response(["One two", latch, " three"], prompt_contains="plain")
    engine.set_response(['{"a":', latch, " 1}"], prompt_contains="constrained")
    plain_stream = create_response("plain", background=True, stream=True)
    constrained_stream = create_response("constrained, read", background=True, stream=True, text=JSON_TEXT_OPTIONS)
    constrained_response = create_response("constrained, unread", background=True, text=JSON_TEXT_OPTIONS)
    events = read_until_text_delta(plain_stream)
    read_until_text_delta(constrained_stream)
    engine.wait_until_running(3)
    stack.kill_role("jobs")
    engine.wait_until_idle()
    latch.release()

    events += plain_stream
    assert_stream_complete(events, "One two three")
    assert events[-1].response.usage.output_tokens == len(model.encode("One two three")) + 1
    assert [request.resumed_token_count for request in engine.requests if "plain" in request.prompt] == [0, 2]
    assert wait_for_response_end(client, constrained_response).output_text == '{"a": 1}'
    with pytest.raises(openai.APIError, match="cannot resume"):
        list(constrained_stream)


def test_expired_responses_and_events_free_storage(model, enter_context, tmp_path):
    engine = enter_context(MockVllmEngine(model))
    stack = enter_context(Stack(tmp_path, engine, options=("--retention", "2s")))

    def create_stored_response(index):
        return stack.client.responses.create(model=engine.name, input="Hi", background=index % 4 == 0).id

    with ThreadPoolExecutor(8) as pool:
        response_ids = list(pool.map(create_stored_response, range(200)))
    assert stack.jetstream.get_streams()["KV_tokenbus_events"].state.last_seq >= 100

    def is_store_empty():
        streams = stack.jetstream.get_streams()
        return not any(
            streams[name].state.bytes for name in ("KV_tokenbus_events", "KV_tokenbus_responses", "tokenbus_jobs")
        )

    wait_until(is_store_empty, "the store to be empty")
    assert {stack.get_status(f"/v1/responses/{response_ids[0]}{query}") for query in ("", "?stream=true")} == {404}
