"""Measures whether storage operations slow down with size. Usage: python -m bench.storage [responses] [turns]"""

import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from bench.jobs import run_stack
from bench.support.engine_process import MockEngineProcess
from tests.support.model import build_model
from tests.support.stack import Stack
from tokenbus.bus.connection import Connection
from tokenbus.schemas.ids import generate_response_id
from tokenbus.schemas.request import DEFAULT_TENANT
from tokenbus.schemas.settings import Settings
from tokenbus.schemas.stored.base import ValueHeader
from tokenbus.storage.keys import make_response_key
from tokenbus.storage.responses import ResponseStore

RESPONSE_COUNTS = (40_000, 400_000)
TURN_COUNTS = (200, 2_000)
SAMPLE_COUNT = 40
PARALLEL_DELETE_COUNT = 32
FILL_BATCH_SIZE = 500
ITEMS_BODY = {"items": [{"role": "user", "content": "Hi"}]}

type Request = tuple[str, str, dict | None]  # Method, path and body.
type Latencies = dict[str, float]  # Median milliseconds, by operation.


def send_request(stack: Stack, method: str, path: str, body: dict | None = None) -> Any:
    return stack.http.request(method, f"/v1/{path}", json=body).raise_for_status().json()


def measure_median_ms[T](operation: Callable[[T], object], arguments: Iterable[T] = range(SAMPLE_COUNT)) -> float:
    durations_s = []
    for argument in arguments:
        start_time = time.perf_counter()
        operation(argument)
        durations_s.append(time.perf_counter() - start_time)
    return statistics.median(durations_s) * 1000


async def copy_response(broker_url: str, response_id: str, copy_count: int) -> list[str]:
    """Store copies of the response with pipelined writes, and return their ids."""
    connection = Connection("observer", Settings())
    await connection.open(broker_url)
    try:
        store = ResponseStore(connection, retention_s=None)
        original = await store.find(DEFAULT_TENANT, response_id)
        assert original
        copy_ids = [generate_response_id(None) for _ in range(copy_count)]
        for batch in itertools.batched(copy_ids, FILL_BATCH_SIZE, strict=False):
            for copy_id in batch:
                data = msgspec.msgpack.encode(replace(original.record, id=copy_id))
                header = ValueHeader(write_id="0" * 12, written_at=time.time(), chunk_count=1, data=data)
                subject = f"$KV.{store.bucket.name}.{make_response_key(DEFAULT_TENANT, copy_id)}"
                if copy_id == batch[-1]:  # Its acknowledgement covers the batch.
                    await connection.jetstream.publish(subject, msgspec.msgpack.encode(header), timeout=60)
                else:
                    await connection.nats.publish(subject, msgspec.msgpack.encode(header))
        return copy_ids
    finally:
        await connection.close()


def create_conversation(stack: Stack, turn_count: int) -> tuple[str, list[str]]:
    """Return the path of a new conversation, and the ids of its items."""
    path = f"conversations/{send_request(stack, 'POST', 'conversations', {})['id']}"
    return path, [send_request(stack, "POST", f"{path}/items", ITEMS_BODY)["last_id"] for _ in range(turn_count)]


def measure_responses(stack: Stack, model_name: str) -> list[Latencies]:
    def create_response(_: object) -> str:
        return send_request(stack, "POST", "responses", {"model": model_name, "input": "Hi"})["id"]

    def delete_response(response_id: str) -> None:
        send_request(stack, "DELETE", f"responses/{response_id}")

    def take_random_ids(count: int = SAMPLE_COUNT) -> list[str]:
        return [response_ids.pop(random.randrange(len(response_ids))) for _ in range(count)]

    original_id = create_response(None)
    path, _ = create_conversation(stack, turn_count=1)
    response_ids: list[str] = []
    results = []
    for response_count in RESPONSE_COUNTS:
        response_ids += asyncio.run(copy_response(stack.broker_url, original_id, response_count - len(response_ids)))
        latencies = {
            "create": measure_median_ms(create_response),
            "get, newest": measure_median_ms(
                lambda response_id: send_request(stack, "GET", f"responses/{response_id}"), response_ids[-SAMPLE_COUNT:]
            ),
            "get, random": measure_median_ms(
                lambda response_id: send_request(stack, "GET", f"responses/{response_id}"), take_random_ids()
            ),
            "append": measure_median_ms(lambda _: send_request(stack, "POST", f"{path}/items", ITEMS_BODY)),
            "list": measure_median_ms(lambda _: send_request(stack, "GET", f"{path}/items")),
            "delete, newest": measure_median_ms(delete_response, [response_ids.pop() for _ in range(SAMPLE_COUNT)]),
            "delete, random": measure_median_ms(delete_response, take_random_ids()),
        }
        with ThreadPoolExecutor(PARALLEL_DELETE_COUNT) as pool:
            latencies[f"{PARALLEL_DELETE_COUNT} parallel deletes"] = measure_median_ms(
                lambda ids: list(pool.map(delete_response, ids)), [take_random_ids(PARALLEL_DELETE_COUNT)]
            )
        results.append(latencies)
    return results


def prepare_conversation_requests(stack: Stack, model_name: str, turn_count: int) -> dict[str, list[Request]]:
    """Create a conversation, and return the requests to measure on it, by operation."""
    initial_bytes = stack.jetstream.get_total_bytes()
    path, item_ids = create_conversation(stack, turn_count)
    print(f"{turn_count:,} turns take {(stack.jetstream.get_total_bytes() - initial_bytes) / 1e6:.2f} MB")
    sample_ids = random.sample(item_ids[SAMPLE_COUNT:], SAMPLE_COUNT)
    response_body = {"model": model_name, "input": "Hi", "conversation": path.removeprefix("conversations/")}
    return {
        "get": [("GET", path, None)] * SAMPLE_COUNT,
        "get item": [("GET", f"{path}/items/{item_id}", None) for item_id in sample_ids],
        "list": [("GET", f"{path}/items?after={item_id}", None) for item_id in sample_ids],
        "create response": [("POST", "responses", response_body)] * SAMPLE_COUNT,
        "append": [("POST", f"{path}/items", ITEMS_BODY)] * SAMPLE_COUNT,
        "delete item": [("DELETE", f"{path}/items/{item_id}", None) for item_id in sample_ids],
        "delete": [("DELETE", path, None)],
    }


def measure_turns(stack: Stack, model_name: str) -> list[Latencies]:
    """Alternate between the conversations, so that a change in the machine's load affects both."""
    request_sets = [prepare_conversation_requests(stack, model_name, turn_count) for turn_count in TURN_COUNTS]
    results: list[Latencies] = [{} for _ in TURN_COUNTS]
    for operation in request_sets[0]:
        rounds_ms = [
            [measure_median_ms(lambda request: send_request(stack, *request), [request]) for request in requests]
            for requests in zip(*(request_set[operation] for request_set in request_sets), strict=True)
        ]
        for latencies, durations_ms in zip(results, zip(*rounds_ms, strict=True), strict=True):
            latencies[operation] = statistics.median(durations_ms)
    return results


SCENARIOS = {"responses": (measure_responses, RESPONSE_COUNTS), "turns": (measure_turns, TURN_COUNTS)}


def main() -> None:
    if unknown_names := set(sys.argv[1:]) - SCENARIOS.keys():
        sys.exit(f"Unknown scenario {unknown_names.pop()!r}. Expected one of: {', '.join(SCENARIOS)}.")
    with tempfile.TemporaryDirectory() as model_directory:
        build_model(Path(model_directory))
        for name in sys.argv[1:] or SCENARIOS:
            measure_scenario, (small_size, large_size) = SCENARIOS[name]
            engine = MockEngineProcess(Path(model_directory))
            with run_stack(engine) as stack:
                small, large = measure_scenario(stack, engine.name)
            print(f"| Median ms | {small_size:,} {name} | {large_size:,} {name} | Ratio |\n|---|---|---|---|")
            for operation, small_ms in small.items():
                print(f"| {operation} | {small_ms:.1f} | {large[operation]:.1f} | {large[operation] / small_ms:.1f} |")


if __name__ == "__main__":
    main()
