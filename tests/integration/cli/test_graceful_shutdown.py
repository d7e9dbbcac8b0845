"""Processes that receive SIGTERM or SIGINT, or are suspended and resumed."""

import asyncio
import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api_variants import NON_STREAMING, STREAMING
from tests.support.metrics import get_metric_samples
from tests.support.mock_vllm import MockVllmEngine
from tests.support.process import is_alive
from tests.support.script import Latch
from tests.support.stack import ROLES, Stack
from tests.support.waiting import DEFAULT_TIMEOUT_S, wait_until
from tokenbus.bus.node import Node
from tokenbus.schemas.bus_messages import AttemptFailed
from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.settings import Settings


@pytest.fixture(scope="module")
def shared_stack(small_model, tmp_path_factory):
    with MockVllmEngine(small_model) as engine, Stack(tmp_path_factory.mktemp("stack"), engine) as stack:
        yield stack


def start_blocked_stream(stack, engine):
    """Start a stream that blocks on a latch. Return a function that releases it and returns the full content."""
    latch = Latch()
    engine.set_response(["One two", latch, " three"])
    stream = STREAMING.send_request(stack.client, engine.name)

    def finish_stream():
        latch.release()
        return STREAMING.normalize_response(list(stream)).content

    return finish_stream


@pytest.mark.parametrize("role", ROLES)
def test_stream_completes_without_retry_when_role_receives_sigterm(role, stack, engine):
    finish_stream = start_blocked_stream(stack, engine)
    process = stack.find_process(role)
    process.terminate()
    wait_until(lambda: stack.get_status("/health/ready") != 200, "the readiness check to fail")
    assert finish_stream() == "One two three"
    assert len(engine.requests) == 1
    wait_until(lambda: not is_alive(process), "the process to exit")


def test_background_response_completes_when_jobs_worker_receives_sigterm(stack, create_response, engine):
    engine.set_response(["One two", latch := Latch(), " three"])
    response = create_response("Hi", background=True)
    process = stack.find_process("jobs")
    latch.wait_until_reached()
    process.terminate()
    latch.release()
    wait_until(lambda: stack.client.responses.retrieve(response.id).status == "completed", "the job to end")
    assert len(engine.requests) == 1
    wait_until(lambda: not is_alive(process), "the process to exit")


def test_draining_dispatch_worker_waits_for_request_in_preprocess(stack, engine):
    preprocess_worker = stack.find_process("preprocess")
    dispatch_worker = stack.find_process("dispatch")
    preprocess_worker.suspend()
    with ThreadPoolExecutor() as pool:
        response_future = pool.submit(NON_STREAMING.send_prompt, stack.client, engine.name)
        time.sleep(0.3)
        dispatch_worker.terminate()
        time.sleep(0.3)
        was_alive_while_draining = is_alive(dispatch_worker)
        preprocess_worker.resume()
        assert response_future.result().content == "Hello there."
    assert was_alive_while_draining
    wait_until(lambda: not is_alive(dispatch_worker), "the process to exit")
    wait_until(lambda: get_metric_samples(stack, "tokenbus_engine_requests"), "the replacement dispatch worker")


def test_stream_fails_over_when_grace_period_expires(stack, engine):
    finish_stream = start_blocked_stream(stack, engine)
    stack.find_process("dispatch").send_signal(signal.SIGINT)
    wait_until(lambda: len(engine.requests) == 2, "the replacement worker to resume the request")
    assert finish_stream() == "One two three"


def test_resumed_dispatch_worker_continues_engine_call_without_duplicate_output(stack, engine):
    finish_stream = start_blocked_stream(stack, engine)
    process = stack.find_process("dispatch")
    process.suspend()
    wait_until(lambda: stack.get_status("/health/ready") == 503, "the worker's heartbeat to expire")
    process.resume()
    wait_until(lambda: stack.get_status("/health/ready") == 200, "the worker to rejoin")
    assert finish_stream() == "One two three"
    engine.wait_until_idle()
    assert len(engine.requests) == 1


def test_stream_completes_when_supervisor_receives_sigterm(stack, engine):
    finish_stream = start_blocked_stream(stack, engine)
    stack.child.send_signal(signal.SIGTERM)
    wait_until(lambda: stack.get_status("/health/live") is None, "the ingress to stop listening")
    assert finish_stream() == "One two three"
    assert stack.child.wait(DEFAULT_TIMEOUT_S) == 0
    stack.start()


@pytest.mark.parametrize("message_length", [10, 60_000_000])
def test_node_delivers_last_message_when_drain_ends(broker, message_length):
    """A node may still buffer messages when it becomes idle, and the receiver has to pull an oversized one."""
    message = AttemptFailed("attempt-id", ErrorInfo(500, "internal_error", "a" * message_length))

    async def drain_and_receive():
        receiver = Node("ingress", Settings())
        draining_node = Node("tools", Settings())
        received_messages = asyncio.Queue()
        poll_counter = itertools.count()

        def is_idle():
            poll_index = next(poll_counter)
            if poll_index == 1:
                draining_node.send_message(receiver.name, message)
            return poll_index >= 1

        async with receiver.join_cluster(broker, received_messages.put_nowait):
            async with draining_node.join_cluster(broker, received_messages.put_nowait):
                await draining_node.drain(5, is_idle)
            return await asyncio.wait_for(received_messages.get(), timeout=5)

    assert asyncio.run(drain_and_receive()) == message
