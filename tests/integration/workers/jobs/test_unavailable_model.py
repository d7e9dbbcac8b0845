"""Jobs for an unavailable model that exceed the jobs worker's concurrency limits."""

from tests.support.batches import (
    create_batch,
    make_batch_file,
    make_request_bodies,
    poll_batch,
    wait_for_batch_end,
    wait_for_response_end,
)
from tests.support.mock_vllm import MockVllmEngine
from tests.support.stack import Stack
from tests.support.waiting import wait_until
from tokenbus.workers.jobs.worker import MAX_CONCURRENT_BACKGROUND_JOBS, MAX_CONCURRENT_BATCH_JOBS


def test_jobs_for_unavailable_model_do_not_block_others_and_complete_after_recovery(model, enter_context, tmp_path):
    healthy_engine = enter_context(MockVllmEngine(model))
    stopped_engine = enter_context(MockVllmEngine(model, name="down"))
    stack = enter_context(Stack(tmp_path, healthy_engine, stopped_engine))
    client = stack.client
    batch_file = make_batch_file([{"model": "down", "input": "Hi"}])

    def create_background_response(engine):
        return client.responses.create(model=engine.name, input="Hi", background=True)

    wait_until(lambda: len(client.models.list().data) == 2, "both models")
    jobs_process = stack.find_process("jobs")
    jobs_process.suspend()
    try:
        responses = [create_background_response(stopped_engine) for _ in range(MAX_CONCURRENT_BACKGROUND_JOBS + 1)]
        stopped_engine.stop()
        wait_until(lambda: len(client.models.list().data) == 1, "the engine to be unavailable")
    finally:
        jobs_process.resume()
    batches = [create_batch(client, batch_file) for _ in range(MAX_CONCURRENT_BATCH_JOBS + 1)]
    wait_until(lambda: poll_batch(client, batches[-2]).status == "in_progress", "all shard slots to be occupied")

    assert wait_for_response_end(client, create_background_response(healthy_engine)).status == "completed"
    healthy_batch = create_batch(client, make_batch_file(make_request_bodies(1)))
    assert wait_for_batch_end(client, healthy_batch).request_counts.completed == 1
    stopped_engine.start()
    assert all(wait_for_response_end(client, response).status == "completed" for response in responses)
    assert all(wait_for_batch_end(client, batch).request_counts.completed == 1 for batch in batches)
