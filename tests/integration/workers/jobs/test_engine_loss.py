"""Batches whose engine is gone, or is crashed by one of their lines."""

from tests.support.batches import (
    create_batch,
    get_batch_results,
    get_result_text,
    make_batch_file,
    make_request_bodies,
    poll_batch,
)
from tests.support.process import TOKENBUS_EXECUTABLE, Process, run_tokenbus
from tests.support.script import Latch, Pause
from tests.support.waiting import wait_until
from tokenbus.workers.jobs.retry_policy import MAX_FAILURES


def test_batch_command_and_status_report_model_without_engine(stack, engine, enter_context, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text('{"input": "Hi"}')
    engine.stop()
    try:
        command = enter_context(Process([TOKENBUS_EXECUTABLE, "batch", source, "--url", stack.url], tmp_path))
        wait_until(lambda: "has no engine" in command.log, "the command to print the reason")
        status_lines = run_tokenbus("status", "--data-dir", stack.data_dir).stdout.splitlines()
        assert any(line.startswith("batch_") and "has no engine" in line for line in status_lines)
    finally:
        engine.start()
    wait_until(lambda: "1 succeeded" in command.log, "the batch to complete")


def test_only_line_that_crashes_engine_fails(client, engine):
    engine.set_response([Pause(0.2), "Done."])
    engine.set_response([Latch()], prompt_contains="crash-engine")
    batch = create_batch(client, make_batch_file(make_request_bodies(1, "crash-engine") + make_request_bodies(1)))

    def crash_engine_and_check_completion():
        if any("crash-engine" in request.prompt for request in engine.running_requests):
            engine.stop()
            engine.start()
        return poll_batch(client, batch).status == "completed"

    wait_until(crash_engine_and_check_completion, "the batch to end", timeout_s=120)
    crashed_result, other_result = get_batch_results(client, poll_batch(client, batch))
    assert "crashed" in crashed_result["response"]["body"]["error"]["message"]
    assert sum("crash-engine" in request.prompt for request in engine.requests) == MAX_FAILURES
    assert get_result_text(other_result) == "Done."
