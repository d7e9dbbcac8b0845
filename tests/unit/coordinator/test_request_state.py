import asyncio
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from tokenbus.coordinator.memory_budget import MemoryBudget
from tokenbus.coordinator.output_stream import forward_output
from tokenbus.coordinator.parent_request import create_child_requests
from tokenbus.coordinator.request_state import RequestState, RunOptions
from tokenbus.schemas.bus_messages import OutputChunk
from tokenbus.schemas.encoder_options import ChatOptions
from tokenbus.schemas.errors import INTERNAL_ERROR, WORKER_LOST, ApiError, make_unavailable_error
from tokenbus.schemas.request import InferenceCall, InferenceRequest, RawPrompt, RequestParams, SamplingParams
from tokenbus.schemas.stored.tokens import Usage

PARAMS = RequestParams(
    id="chatcmpl-1",
    tenant="t",
    created=0,
    model="m",
    encoder_options=ChatOptions(include_usage=False),
    stream=True,
)


def create_state(submitter=None, budget=None, engine_url=None):
    return RequestState(
        InferenceRequest(PARAMS, RawPrompt("Hi")),
        RunOptions(engine_url=engine_url),
        affinity_hash=0,
        submitter=submitter or Mock(),
        budget=budget or MemoryBudget(per_stream_bytes=100, total_bytes=100),
        span=Mock(),
    )


async def collect_output(state, encode_errors=False):
    writes = []

    async def record_write(data, is_last):
        writes.append((data, is_last))

    await forward_output(state, record_write, encode_errors=encode_errors)
    return writes


def test_lost_chunk_causes_a_retry_from_the_received_tokens():
    async def run_scenario():
        was_resubmitted = asyncio.Event()
        state = create_state(Mock(submit_attempt=lambda _: was_resubmitted.set() or True))
        state.handle_chunk(OutputChunk("key", index=0, data=b"a", token_ids=[1]))
        state.handle_chunk(OutputChunk("key", index=2, data=b"c", token_ids=[3]))
        await was_resubmitted.wait()
        assert (state.attempt_id, state.resume_state.token_ids) == ("chatcmpl-1.0.1", [1])
        state.handle_chunk(OutputChunk("key", index=0, data=b"bc", token_ids=[2, 3], usage=Usage()))
        return await collect_output(state)

    assert asyncio.run(run_scenario()) == [(b"abc", True)]


def test_request_without_output_waits_for_a_slow_restart(monkeypatch):
    clock = Mock(return_value=0)
    monkeypatch.setattr("tokenbus.coordinator.request_state.time", Mock(monotonic=clock))

    def submit_attempt(state):
        if not clock.return_value:
            clock.return_value = 15
            raise make_unavailable_error("No dispatch worker is live.")
        state.handle_chunk(OutputChunk("key", data=b"body", usage=Usage()))
        return True

    async def run_scenario():
        state = create_state(Mock(submit_attempt=submit_attempt))
        state.handle_failure(WORKER_LOST)
        return await collect_output(state)

    assert asyncio.run(run_scenario()) == [(b"body", True)]


def test_request_pinned_to_an_engine_is_not_retried():
    state = create_state(engine_url="grpc://e:1")
    state.handle_failure(WORKER_LOST)
    with pytest.raises(ApiError) as error:
        asyncio.run(collect_output(state, encode_errors=True))
    assert error.value.info == WORKER_LOST


def test_error_after_output_is_encoded_as_the_last_events():
    state = create_state()
    state.handle_chunk(OutputChunk("key", index=0, data=b"a"))
    state.handle_failure(INTERNAL_ERROR)
    first_write, (error_events, is_last) = asyncio.run(collect_output(state, encode_errors=True))
    assert (first_write, is_last) == ((b"a", False), True)
    assert b'"internal_error"' in error_events


def test_slow_reader_is_cancelled_and_its_bytes_are_released():
    budget = MemoryBudget(per_stream_bytes=10, total_bytes=100)
    state = create_state(budget=budget)
    for index in range(2):
        state.handle_chunk(OutputChunk("key", index=index, data=b"x" * 11))
    with pytest.raises(ApiError, match="too far behind"):
        asyncio.run(state.read())
    budget.reserve_bytes(100, held_bytes=0, large_limit_bytes=100)  # Succeeds only if the whole budget is free again.
    with pytest.raises(ApiError, match="memory budget"):
        budget.reserve_bytes(1, held_bytes=0, large_limit_bytes=100)


def test_child_requests_repeat_each_input_with_consecutive_seeds():
    params = replace(PARAMS, sampling=SamplingParams(seed=7))
    children = create_child_requests(InferenceCall(params, [RawPrompt("a"), RawPrompt("b")], choice_count=2))
    assert [(child.input.prompt, child.params.choice_index, child.params.sampling.seed) for child in children] == [
        ("a", 0, 7),
        ("a", 1, 8),
        ("b", 2, 7),
        ("b", 3, 8),
    ]
