"""A batch records one result for each line, whichever process crashes."""

import asyncio
import time

from tests.support.api_variants import RESPONSES_PATH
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
from tests.support.mock_vllm import MockVllmEngine
from tests.support.script import Latch, Pause
from tests.support.stack import BROKER_PROCESS, ROLES, Stack
from tests.support.waiting import wait_until
from tokenbus.bus.connection import Connection
from tokenbus.schemas.ids import generate_ordered_id
from tokenbus.schemas.request import DEFAULT_TENANT
from tokenbus.schemas.settings import Settings
from tokenbus.schemas.stored.batches import Batch
from tokenbus.schemas.stored.jobs import ValidationJob
from tokenbus.storage.job_queue import JobQueue


def test_each_line_succeeds_once_when_processes_are_killed(stack, client, engine):
    engine.set_response([Pause(0.02), "Done."])
    batch = create_batch(client, make_batch_file(make_request_bodies(600)))
    for roles in (["jobs", "ingress"], ROLES[1:], [BROKER_PROCESS]):
        started_count = len(engine.requests)
        wait_until(lambda: len(engine.requests) > started_count + 80, "more lines to start")  # noqa: B023
        for role in roles:
            stack.kill_role(role)
    batch = wait_for_batch_end(client, batch)
    assert [get_result_text(entry) for entry in get_batch_results(client, batch)] == ["Done."] * 600
    assert batch.request_counts.completed == 600
    wait_until(lambda: not count_queued_jobs(stack), "the queue to be empty")


def test_line_is_isolated_then_fails_when_it_repeatedly_crashes_worker(stack, client, engine):
    engine.set_response([Latch()], prompt_contains="crash-worker")
    batch = create_batch(client, make_batch_file(make_request_bodies(1, "crash-worker") + make_request_bodies(5)))
    killed_requests = []

    def kill_dispatch_and_check_completion():
        for request in engine.running_requests:
            if "crash-worker" in request.prompt and request not in killed_requests:
                killed_requests.append(request)
                stack.kill_role("dispatch")
        return poll_batch(client, batch).status == "completed"

    wait_until(kill_dispatch_and_check_completion, "the batch to end", timeout_s=120)
    crashed_result, *other_results = get_batch_results(client, poll_batch(client, batch))
    assert (crashed_result["response"]["body"]["error"]["code"], len(killed_requests)) == ("worker_crashed", 6)
    assert [get_result_text(entry) for entry in other_results] == ["Hello there."] * 5


def test_jobs_wait_for_engine_unknown_to_restarted_worker(model, enter_context, tmp_path):
    stopped_engine = enter_context(MockVllmEngine(model))
    healthy_engine = enter_context(MockVllmEngine(model, name="acme/other"))
    stack = enter_context(Stack(tmp_path, stopped_engine, healthy_engine))
    client = stack.client
    stack.find_process("jobs").suspend()
    response = client.responses.create(model=stopped_engine.name, input="Hi", background=True)
    stopped_engine.stop()
    wait_until(lambda: stack.list_models() == {healthy_engine.name}, "the engine to be unavailable")
    stack.kill_role("jobs")
    batch = create_batch(
        client, make_batch_file([*make_request_bodies(1), {"model": healthy_engine.name, "input": "Hi"}])
    )
    wait_until(lambda: poll_batch(client, batch).request_counts.completed, "the other model's line to end")
    wait_until(lambda: client.responses.retrieve(response.id).status != "queued", "the response to start")
    stopped_engine.start()
    assert wait_for_batch_end(client, batch).request_counts.completed == 2
    wait_until(lambda: client.responses.retrieve(response.id).status == "completed", "the response to complete")


def test_batch_completes_when_ingress_crashes_after_enqueueing_validation(stack, client):
    file = client.files.create(file=make_batch_file(make_request_bodies(1)), purpose="batch")
    now = int(time.time())
    batch = Batch(
        id=generate_ordered_id("batch_"),
        endpoint=RESPONSES_PATH,
        input_file_id=file.id,
        completion_window="1h",
        created=now,
        expires=now + 3600,
    )

    async def enqueue_validation_job():
        connection = Connection("ingress", Settings())
        await connection.open(stack.broker_url)
        await JobQueue(connection).enqueue_job(ValidationJob(tenant=DEFAULT_TENANT, id=batch.id, batch=batch))
        await connection.close()

    asyncio.run(enqueue_validation_job())
    wait_until(lambda: stack.get_status(f"/v1/batches/{batch.id}") == 200, "the batch to be stored")
    assert wait_for_batch_end(client, batch).status == "completed"


def test_buckets_disable_broker_revision_pruning(stack, client):
    """After a few crashes, nats-server 2.9 would also prune the newest revisions."""
    wait_for_batch_end(client, create_batch(client, make_batch_file(make_request_bodies(1))))
    bucket_configs = [info.config for name, info in stack.jetstream.get_streams().items() if name.startswith("KV_")]
    assert bucket_configs and all(config.max_msgs_per_subject > 10**6 for config in bucket_configs)
