"""Load and fault scenarios. Each checks every response, and returns its measurements."""

import asyncio
import contextlib
import functools
import itertools
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import uvloop

from tests.support.api_variants import RESPONSES_PATH
from tests.support.fleet import client
from tests.support.fleet.client import RetryableError, send_request
from tests.support.fleet.processes import Fleet
from tests.support.fleet.stateless_engine import (
    JSON_TEMPERATURE,
    TOOL_CALL_TEMPERATURE,
    count_active_requests,
    create_stateless_engine,
)
from tests.support.jetstream import RESPONSES_STREAM
from tests.support.model import ModelFixture
from tests.support.prefix_cache import PrefixCache
from tests.support.stack import WORKER_ROLES

type Measurements = dict[str, Any]

CHECKS = [client.check_stop_string, client.check_tool_call, client.check_two_choices, client.check_structured_output]

FAULT_INTERVAL_S = 1.5
RESTART_DELAY_S = 2
# Long enough for the other processes to consider the suspended one dead.
ENGINE_SUSPENSION_S = 5
WORKER_SUSPENSION_S = 3
ABORT_DELAY_S = 1  # Much shorter than a generation, so a request that was not aborted is still active after it.

MAX_CLIENT_ATTEMPTS = 30
JOBS_TIMEOUT_S = 120

ROUTING_ENGINE_COUNT = 4
CACHE_TOKENS_PER_TURN = 1600  # Each engine's prefix cache holds this many tokens for every turn of every agent.
UNBOUNDED_CACHE_TOKENS = 10**9
SYSTEM_PROMPT_CHARACTERS = 150_000
TOOL_OUTPUT_CHARACTERS = 50_000

SOAK_RAMP_UP_S = 50


def run_scenario(
    scenario: Callable[..., Awaitable[Measurements]], directory: Path, model: ModelFixture, **parameters: int
) -> Measurements:
    with Fleet(directory) as fleet:
        return uvloop.run(scenario(fleet, model, **parameters))


async def inject_faults(
    fleet: Fleet, model: ModelFixture, stream_count: int = 1000, concurrency: int = 100, seed: int = 1
) -> Measurements:
    """Run streams while one worker or engine after another is killed or suspended.

    Only a structured output may end in a retryable error, because a grammar cannot resume mid-output.
    """
    fleet.start_brokers()
    fleet.start_engines(model, count=2, token_interval_s=0.1)
    fleet.start_roles(WORKER_ROLES * 2, ingress_count=2)
    stream_indexes = iter(range(stream_count))
    result_counts = Counter()
    fault_counts = Counter()

    async def run_client() -> None:
        for index in stream_indexes:
            check_index, ingress_index = divmod(index, len(fleet.ingresses))
            check = CHECKS[check_index % len(CHECKS)]
            request = check(fleet.ingresses[ingress_index].port, f"Question {index}")
            result = await _classify_result(request, allow_retryable=check is client.check_structured_output)
            result_counts[result] += 1

    async def kill_and_suspend() -> None:
        targets = [*fleet.workers, *fleet.engines.values()]
        random.Random(seed).shuffle(targets)
        for index, target in enumerate(itertools.cycle(targets)):
            await asyncio.sleep(FAULT_INTERVAL_S)
            # The fault type alternates between targets, and between rounds for the same target.
            if (index + index // len(targets)) % 2:
                fault_counts["kills"] += 1
                target.kill()
                target.start()
                await asyncio.sleep(RESTART_DELAY_S)
            else:
                fault_counts["freezes"] += 1
                target.child.suspend()
                try:
                    await asyncio.sleep(
                        ENGINE_SUSPENSION_S if target in fleet.engines.values() else WORKER_SUSPENSION_S
                    )
                finally:
                    target.child.resume()

    fault_task = asyncio.create_task(kill_and_suspend())
    await asyncio.gather(*(run_client() for _ in range(concurrency)))
    fault_task.cancel()
    await asyncio.sleep(ABORT_DELAY_S)
    return {
        "results": result_counts,
        **fault_counts,
        "leaked_requests": sum(map(count_active_requests, fleet.engines)),
        "recoveries": fleet.sum_metric("tokenbus_recoveries_total"),
    }


async def kill_cluster_leader(
    fleet: Fleet, model: ModelFixture, chain_count: int = 20, turn_count: int = 50, job_count: int = 100
) -> Measurements:
    """Run response chains that alternate between two ingresses, on three brokers.

    Halfway, with background jobs queued, the leader of the responses stream is killed and not restarted.
    """
    fleet.start_brokers(3)
    fleet.start_engines(model, count=1, token_interval_s=0)
    fleet.start_roles([*WORKER_ROLES, "jobs"], ingress_count=2)
    jobs_worker = fleet.workers[-1]
    ports = [ingress.port for ingress in fleet.ingresses]
    responses = []
    retried_errors = []

    async def create_response(index: int, **fields: Any) -> Any:
        body = {"input": "On.", "temperature": JSON_TEMPERATURE, **fields}
        for _ in range(MAX_CLIENT_ATTEMPTS):
            try:
                return await send_request(ports[index % len(ports)], RESPONSES_PATH, body)
            except RetryableError as error:
                retried_errors.append(error)
                await asyncio.sleep(1)
        raise retried_errors[-1]

    async def retrieve_response(response: Any) -> Any:
        return await send_request(ports[0], f"{RESPONSES_PATH}/{response['id']}")

    async def extend_chain(parent: Any, count: int) -> Any:
        for index in range(count):
            response = await create_response(index, previous_response_id=parent["id"] if parent else None)
            assert not parent or response["usage"]["input_tokens"] > parent["usage"]["input_tokens"]
            responses.append(response)
            parent = response
        return parent

    async def wait_for_final_status(job: Any) -> str:
        while job["status"] in ("queued", "in_progress"):
            await asyncio.sleep(0.2)
            job = await retrieve_response(job)
        return job["status"]

    chain_heads = await asyncio.gather(*(extend_chain(None, turn_count // 2) for _ in range(chain_count)))
    jobs_worker.child.suspend()
    jobs = [await create_response(index, background=True) for index in range(job_count)]
    jobs_worker.child.resume()
    second_half = asyncio.gather(*(extend_chain(head, turn_count - turn_count // 2) for head in chain_heads))
    await asyncio.sleep(0.05)  # Lets the first requests of the second half start.
    fleet.get_stream_leader(RESPONSES_STREAM).kill()
    kill_time = time.monotonic()
    await create_response(0)
    pause_s = round(time.monotonic() - kill_time, 1)
    await second_half
    intact_count = sum([await retrieve_response(response) == response for response in responses])
    async with asyncio.timeout(JOBS_TIMEOUT_S):
        job_statuses = Counter([await wait_for_final_status(job) for job in jobs])
    return {
        "turns": len(responses),
        "intact_turns": intact_count,
        "jobs": job_statuses,
        "client_retries": len(retried_errors),
        "pause_s": pause_s,
    }


async def measure_routing(
    fleet: Fleet,
    model: ModelFixture,
    dispatcher_count: int = 3,
    agent_count: int = 16,
    turn_count: int = 16,
    seed: int = 1,
) -> Measurements:
    """Run tool loops that share a system prompt, and compare bounded prefix caches with one unbounded cache."""
    ideal_cache = PrefixCache(UNBOUNDED_CACHE_TOKENS)
    caches = [PrefixCache(CACHE_TOKENS_PER_TURN * agent_count * turn_count) for _ in range(ROUTING_ENGINE_COUNT)]
    computed_tokens = Counter()
    request_counts = [0] * ROUTING_ENGINE_COUNT

    def record_prompt(engine_index: int, prompt: list[int]) -> None:
        computed_tokens["fleet"] += caches[engine_index].insert_prompt(prompt)
        computed_tokens["ideal"] += ideal_cache.insert_prompt(prompt)
        request_counts[engine_index] += 1

    async def run_agent(agent_index: int) -> None:
        await asyncio.sleep(random.Random(f"{seed}/{agent_index}").random())
        body = {
            "instructions": model.make_filler_text(SYSTEM_PROMPT_CHARACTERS, seed),
            "tools": [client.READ_TOOL],
            "temperature": TOOL_CALL_TEMPERATURE,
        }
        turn_fields: dict[str, Any] = {"input": f"Task {agent_index}"}
        for turn_index in range(turn_count):
            response = await send_request(fleet.ingresses[0].port, RESPONSES_PATH, body | turn_fields)
            output = model.make_filler_text(TOOL_OUTPUT_CHARACTERS, hash((seed, agent_index, turn_index)))
            result = {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": output}
            turn_fields = {"previous_response_id": response["id"], "input": [result]}

    with contextlib.ExitStack() as exit_stack:
        engine_urls = []
        for index in range(ROUTING_ENGINE_COUNT):
            on_prompt = functools.partial(record_prompt, index)
            engine = create_stateless_engine(model, token_interval_s=0.02, on_prompt=on_prompt)
            engine_urls.append(exit_stack.enter_context(engine).url)
        fleet.start_brokers()
        fleet.start_roles(["preprocess", "postprocess", *["dispatch"] * dispatcher_count], backend_urls=engine_urls)
        await asyncio.gather(*map(run_agent, range(agent_count)))
    return {
        "prefill_ratio_to_ideal": round(computed_tokens["fleet"] / computed_tokens["ideal"], 3),
        "requests_by_engine": request_counts,
    }


async def run_soak_test(fleet: Fleet, model: ModelFixture, stream_count: int = 2000, minutes: int = 10) -> Measurements:
    """Keep `stream_count` slow streams open, and sample the total resident memory of all roles every minute."""
    fleet.start_brokers()
    fleet.start_engines(model, count=1, token_interval_s=2)
    fleet.start_roles()
    result_counts = Counter()
    in_flight_counts = []
    megabytes = []

    async def run_client(index: int) -> None:
        await asyncio.sleep(SOAK_RAMP_UP_S * index / stream_count)
        check = client.check_tool_call if index % 2 else client.check_stop_string
        for turn_index in itertools.count():
            result = await _classify_result(check(fleet.ingresses[0].port, f"Question {index}.{turn_index}"))
            result_counts[result] += 1

    clients = asyncio.gather(*map(run_client, range(stream_count)))
    for _ in range(minutes):
        await asyncio.sleep(60)
        in_flight_counts.append(int(fleet.sum_metric("tokenbus_requests_in_flight")))
        megabytes.append(round(fleet.sum_metric("process_resident_memory_bytes") / 1e6))
    clients.cancel()
    await asyncio.gather(clients, return_exceptions=True)
    return {"results": result_counts, "streams_by_minute": in_flight_counts, "megabytes_by_minute": megabytes}


async def _classify_result(request: Awaitable[None], allow_retryable: bool = False) -> str:
    """Await `request`, and return "correct", "retryable" or a description of its failure."""
    try:
        await request
    except RetryableError as error:
        return "retryable" if allow_retryable else f"failed: {error}"
    except (AssertionError, OSError, EOFError) as error:
        return f"incorrect: {error!r:.200}"
    return "correct"
