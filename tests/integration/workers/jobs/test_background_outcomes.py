"""How a background response ends: its status, its conversation, its last event and its stored size."""

import asyncio
import contextlib
import json

import grpc
import pytest
from msgspec.structs import replace

from tests.integration.storage.test_stored_formats import open_connection
from tests.integration.workers.jobs.test_background import read_until_text_delta
from tests.support.batches import wait_for_response_end
from tests.support.response_parsing import parse_response_events
from tests.support.script import Fail, Latch, Pause, RepeatForever
from tests.support.stack import create_ingress
from tests.support.waiting import wait_until
from tokenbus.apis.responses.decoder import decode_request
from tokenbus.apis.sse import DONE_EVENT, parse_events
from tokenbus.schemas.errors import make_unavailable_error
from tokenbus.schemas.request import DEFAULT_TENANT
from tokenbus.schemas.stored.items import Message
from tokenbus.schemas.stored.jobs import BackgroundJob
from tokenbus.schemas.stored.journals import EventsEntry, SettledRequest
from tokenbus.schemas.stored.tokens import Usage
from tokenbus.service import background_stream
from tokenbus.service.background import BackgroundService
from tokenbus.storage.job_queue import JobQueue
from tokenbus.storage.kv_store import RevisionConflictError
from tokenbus.storage.stores import Stores

MAX_STORED_BYTES = 30_000


def read_journal(stack, response):
    async def read_entries():
        async with open_connection(stack.broker_url) as connection:
            service = BackgroundService(connection, Stores(connection, retention_s=None))
            journal = service.open_event_journal(DEFAULT_TENANT, response.id)
            return b"".join([entry.data async for entry in journal.read_new_entries()])

    return asyncio.run(read_entries())


@pytest.fixture
def run_without_worker(stack, engine, monkeypatch):
    """`run_without_worker(scenario, **fields)` awaits `scenario(service, stores, response)` for an unqueued job."""

    async def skip_enqueue(job):
        pass

    async def run_scenario(scenario, fields):
        async with open_connection(stack.broker_url) as connection:
            stores = Stores(connection, retention_s=None)
            monkeypatch.setattr(stores.job_queue, "enqueue_job", skip_enqueue)
            await stores.responses.ensure_buckets()
            service = BackgroundService(connection, stores)
            body = json.dumps({"model": "m", "input": "Hi", "background": True, **fields}).encode()
            response = await service.submit(
                decode_request(body, DEFAULT_TENANT), body, SettledRequest(model=engine.name)
            )
            await scenario(service, stores, response)
            return response

    return lambda scenario, **fields: asyncio.run(run_scenario(scenario, fields))


@pytest.mark.parametrize("is_cancelled_first", [True, False])
def test_conversation_has_turn_only_if_completion_precedes_cancel(run_without_worker, client, is_cancelled_first):
    async def race_cancel_with_worker(service, stores, response):
        journal = service.open_event_journal(DEFAULT_TENANT, response.id)
        await journal.read_to_end()
        if is_cancelled_first:
            await service.cancel(DEFAULT_TENANT, response.id)
        body = response.body.replace(b'"queued"', b'"completed"')
        completed_response = replace(response, status=None, body=body, output=[Message("assistant", "Done.", id="m")])
        with contextlib.suppress(RevisionConflictError):
            await journal.append_entry(EventsEntry(data=DONE_EVENT, sequence_number=2, response=completed_response))
        await service.cancel(DEFAULT_TENANT, response.id)  # The worker has crashed before its commit.

    conversation_id = client.conversations.create().id
    response = run_without_worker(race_cancel_with_worker, conversation=conversation_id)
    outcome = (
        client.responses.retrieve(response.id).status,
        len(client.conversations.items.list(conversation_id).data),
    )
    assert outcome == (("cancelled", 0) if is_cancelled_first else ("completed", 2))


@pytest.mark.parametrize(
    ("fault", "expected_type"),
    [("short outage", "response.incomplete"), ("long outage", "error"), ("shutdown", "error")],
)
def test_stream_ends_in_terminal_event_after_fault(run_without_worker, monkeypatch, fault, expected_type):
    monkeypatch.setattr(background_stream, "_POLL_INTERVAL_S", 0.01)
    if fault == "long outage":
        monkeypatch.setattr(background_stream, "OUTAGE_TIMEOUT_S", 0)

    async def read_stream(service, stores, response):
        async def fail_once(tenant, response_id):
            del stores.responses.find
            await service.cancel(tenant, response_id)
            raise make_unavailable_error("JetStream was unavailable.")

        stream = service.stream_events(DEFAULT_TENANT, response, starting_after=-1)
        data = await anext(stream)
        if fault == "shutdown":
            service.abort_streams()
        else:
            stores.responses.find = fail_once
        data += b"".join([chunk async for chunk in stream])
        event_names = [event.name.decode() for event in parse_events(data)]
        assert event_names == ["response.created", "response.queued", expected_type, ""]

    run_without_worker(read_stream)


def test_cancelled_response_keeps_output_and_usage(stack, client, create_response, engine, model):
    engine.set_response(["One two", Latch()])
    stream = create_response("Hi", background=True, stream=True)
    events = read_until_text_delta(stream)
    cancelled_response = client.responses.cancel(events[0].response.id)
    events += stream
    assert (events[-1].type, events[-1].response) == ("response.incomplete", cancelled_response)
    assert (cancelled_response.status, cancelled_response.output[-1].status) == ("cancelled", "incomplete")
    assert cancelled_response.output_text == "One two"
    assert cancelled_response.usage.input_tokens == len(engine.last_request.prompt_ids)
    assert cancelled_response.usage.output_tokens == len(model.encode("One two"))
    replayed_events = parse_response_events(stack.http.get(f"/v1/responses/{cancelled_response.id}?stream=true"))
    assert [event.to_dict() for event in replayed_events] == [event.to_dict() for event in events]
    engine.wait_until_idle()


def test_cancelled_response_keeps_only_its_last_attempt_if_it_cannot_resume(stack, client, create_response, engine):
    latch = Latch()
    engine.set_response(["Discarded", latch, Fail(grpc.StatusCode.INTERNAL)])
    response = create_response("Hi", background=True, extra_body={"seed": 1})
    latch.wait_until_reached()
    wait_until(lambda: b"Discarded" in read_journal(stack, response), "the first attempt to be journaled")
    engine.set_response(["Kept", Latch()])
    latch.release()
    wait_until(lambda: b"Kept" in read_journal(stack, response), "the second attempt to be journaled")
    assert client.responses.cancel(response.id).output_text == "Kept"
    events = parse_response_events(stack.http.get(f"/v1/responses/{response.id}?stream=true"))
    assert "".join(event.delta for event in events if event.type.endswith(".delta")) == "Kept"
    engine.wait_until_idle()


def test_journaled_tokens_do_not_resume_under_another_tokenizer(run_without_worker, client, engine):
    async def journal_tokens_and_enqueue(service, stores, response):
        journal = service.open_event_journal(DEFAULT_TENANT, response.id)
        await journal.read_to_end()
        await journal.append_entry(
            EventsEntry(
                data=b": -\n\n", sequence_number=2, token_ids=[7], prompt_usage=Usage(1), tokenizer_digest="old"
            )
        )
        await JobQueue.enqueue_job(stores.job_queue, BackgroundJob(tenant=DEFAULT_TENANT, id=response.id))

    response = wait_for_response_end(client, run_without_worker(journal_tokens_and_enqueue))
    assert (response.status, engine.requests) == ("failed", [])
    assert "another tokenizer" in response.error.message


def test_stream_of_deleted_response_ends_in_terminal_event(client, create_response, engine):
    engine.set_response([RepeatForever()])
    stream = create_response("Hi", background=True, stream=True)
    client.responses.delete(read_until_text_delta(stream)[0].response.id)
    assert list(stream)[-1].response.status == "cancelled"
    engine.wait_until_idle()


def test_alias_of_ingress_alone_applies_to_job(stack, engine, enter_context, tmp_path):
    ingress = enter_context(create_ingress(tmp_path, stack.broker_url, "--alias", f"nickname={engine.name}"))
    ingress.wait_until_ready()
    response = ingress.client.responses.create(model="nickname", input="Hi", background=True)
    response = wait_for_response_end(ingress.client, response)
    assert (response.status, response.model) == ("completed", engine.name)


def test_response_of_500_tokens_is_stored_compactly_and_replays(stack, client, create_response, engine):
    words = [f" {index * 7919 % 1000}" for index in range(500)]
    engine.set_response([step for word in words for step in (word, Pause(0.001))])
    initial_bytes = stack.jetstream.get_total_bytes()
    events = list(create_response("Hi", background=True, stream=True, max_output_tokens=500))
    assert events[-1].response.usage.output_tokens == 500
    wait_until(
        lambda: stack.jetstream.get_total_bytes() - initial_bytes < MAX_STORED_BYTES, "the journal to be deleted"
    )
    assert list(client.responses.retrieve(events[0].response.id, stream=True)) == events
