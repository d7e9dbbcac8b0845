"""Measures batches and background responses at full size. Usage: python -m bench.jobs [SCENARIO]..."""

import contextlib
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from openai.types import Batch

from bench.support.engine_process import MockEngineProcess
from bench.support.load import measure_direct_requests
from tests.support.batches import (
    TERMINAL_STATUSES,
    count_queued_jobs,
    create_batch,
    get_batch_results,
    get_result_text,
    make_batch_file,
    make_request_bodies,
    poll_batch,
)
from tests.support.model import ModelFixture, build_model
from tests.support.prefix_cache import BLOCK_TOKENS
from tests.support.process import kill_processes
from tests.support.stack import BROKER_PROCESS, ROLES, Stack, create_worker
from tests.support.waiting import wait_until

LINE_COUNT = 50_000
BATCH_TIMEOUT_S = 900
WORKER_JOIN_DELAY_S = 5
MEBIBYTE = 2**20
TEXT_DELTA_EVENT = "response.output_text.delta"


@contextlib.contextmanager
def run_stack(engine: MockEngineProcess, *options: object, extra_roles: tuple[str, ...] = ()) -> Iterator[Stack]:
    """Run `engine`, `tokenbus up` with `options`, and one more worker for each of `extra_roles`."""
    with contextlib.ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        stack = exit_stack.enter_context(Stack(directory, exit_stack.enter_context(engine), options=options))
        for role in extra_roles:
            role_options = ("--backend", engine.url, *options) if role == "dispatch" else ()
            exit_stack.enter_context(create_worker(directory / role, stack.broker_url, role, *role_options))
        if extra_roles:
            time.sleep(WORKER_JOIN_DELAY_S)
        yield stack


def wait_for_batch_success(stack: Stack, batch: Batch) -> Batch:
    while (batch := poll_batch(stack.client, batch)).status not in TERMINAL_STATUSES:
        time.sleep(0.2)
    assert batch.request_counts.completed == batch.request_counts.total > 0, batch
    return batch


def measure_batch(stack: Stack, bodies: list[dict]) -> float:
    """Run `bodies` as a batch, and return the elapsed seconds."""
    data = make_batch_file(bodies)
    start_time = time.monotonic()
    wait_for_batch_success(stack, create_batch(stack.client, data))
    return time.monotonic() - start_time


def inject_faults(model: ModelFixture) -> None:
    """Kill one process every 2 to 5 seconds during a batch. Each round kills every process once, in random order."""
    engine = MockEngineProcess(model.directory)
    process_names = [*ROLES, "jobs", BROKER_PROCESS]
    kill_counts = Counter()
    kill_order = itertools.chain.from_iterable(
        random.sample(process_names, len(process_names)) for _ in itertools.count()
    )
    with run_stack(engine) as stack:
        batch = create_batch(stack.client, make_batch_file(make_request_bodies(LINE_COUNT)))
        start_time = time.monotonic()
        while (batch := poll_batch(stack.client, batch)).status not in TERMINAL_STATUSES:
            assert time.monotonic() < start_time + BATCH_TIMEOUT_S, f"the batch did not end within {BATCH_TIMEOUT_S} s"
            process_name = next(kill_order)
            stack.kill_role(process_name)
            kill_counts[process_name] += 1
            print(f"  {batch.request_counts.completed} done, killed {process_name}", file=sys.stderr)
            time.sleep(random.uniform(2, 5))
        elapsed_s = time.monotonic() - start_time
        stack.wait_until_ready()
        correct_count = sum(
            entry["response"]["status_code"] == 200 and get_result_text(entry) == engine.output
            for entry in get_batch_results(stack.client, batch)
        )
        print(
            f"{correct_count} of {LINE_COUNT} lines correct, once each, in {elapsed_s:.0f} s "
            f"with {kill_counts.total()} kills: {dict(kill_counts)}"
        )
        wait_until(lambda: not count_queued_jobs(stack), "the queue to be empty")
        print("the queue is empty")


def measure_throughput(model: ModelFixture) -> None:
    with run_stack(MockEngineProcess(model.directory)) as stack:
        measure_batch(stack, make_request_bodies(500))
        small_batch_s = measure_batch(stack, make_request_bodies(LINE_COUNT // 10))
        direct_bodies = make_request_bodies(LINE_COUNT // 5)
        direct_rate = len(direct_bodies) / measure_direct_requests(stack.port, direct_bodies, concurrency=56)
        large_batch_s = measure_batch(stack, make_request_bodies(LINE_COUNT))
    print(
        f"{LINE_COUNT / large_batch_s:.0f} lines/s in a batch, {direct_rate:.0f} directly: "
        f"{LINE_COUNT / large_batch_s / direct_rate:.2f} times as much"
    )
    print(
        f"{LINE_COUNT // 10} lines take {small_batch_s:.1f} s and {LINE_COUNT} take {large_batch_s:.1f} s: "
        f"{large_batch_s / small_batch_s:.1f} times as long"
    )


def measure_memory(model: ModelFixture) -> None:
    data = make_batch_file(
        {"model": "scripted", "input": model.make_filler_text(4050, seed)} for seed in range(LINE_COUNT)
    )
    with run_stack(MockEngineProcess(model.directory)) as stack, ThreadPoolExecutor() as pool:
        measure_batch(stack, make_request_bodies(100))
        processes = {name: stack.find_process(name) for name in (*ROLES, "jobs", BROKER_PROCESS)}
        baseline = {name: process.memory_info().rss for name, process in processes.items()}
        peak = dict(baseline)
        batch_future = pool.submit(
            lambda: get_batch_results(stack.client, wait_for_batch_success(stack, create_batch(stack.client, data)))
        )
        while not batch_future.done():
            peak = {name: max(peak[name], process.memory_info().rss) for name, process in processes.items()}
            time.sleep(0.05)
        batch_future.result()
    print(
        f"growth in MB on a file of {len(data) // MEBIBYTE} MB:",
        {name: (peak[name] - baseline[name]) // MEBIBYTE for name in peak},
    )


def measure_prefix_reuse(model: ModelFixture) -> None:
    """Print the prompt tokens that the engine computes for a batch, and for its lines sent in file order."""
    prefixes = [model.make_filler_text(28_000, seed) for seed in range(50)]
    bodies = [{**body, "instructions": prefixes[index % 50]} for index, body in enumerate(make_request_bodies(2000))]
    random.Random(1).shuffle(bodies)
    prefix_tokens = max(len(model.encode(prefix)) for prefix in prefixes) + BLOCK_TOKENS
    engine = MockEngineProcess(model.directory, cache_tokens=5 * prefix_tokens)
    with run_stack(engine) as stack:
        measure_batch(stack, bodies)
        batch_tokens = engine.computed_tokens.value
        measure_direct_requests(stack.port, bodies, concurrency=1)
        file_order_tokens = engine.computed_tokens.value - batch_tokens
    print(
        f"prompt tokens computed: {batch_tokens} in a batch, {file_order_tokens} in file order: "
        f"{batch_tokens / file_order_tokens:.3f} times as much"
    )


def measure_interactive_latency(model: ModelFixture) -> None:
    """Print the first-token latency of interactive requests without and with a running batch."""
    engine = MockEngineProcess(
        model.directory, " word" * 50, first_token_delay_s=0.02, token_interval_s=0.01, max_concurrency=16
    )

    def measure_first_token_ms(stack: Stack) -> float:
        latencies_ms = []
        for _ in range(40):
            start_time = time.monotonic()
            with stack.client.responses.create(model=engine.name, input="Hi", stream=True) as events:
                next(event for event in events if event.type == TEXT_DELTA_EVENT)
                latencies_ms.append(1000 * (time.monotonic() - start_time))
            time.sleep(random.uniform(0, 0.2))
        return statistics.median(latencies_ms)

    extra_roles = ("dispatch", "dispatch", "jobs")
    with run_stack(engine, "--engine-capacity", engine.max_concurrency, extra_roles=extra_roles) as stack:
        idle_ms = measure_first_token_ms(stack)
        create_batch(stack.client, make_batch_file(make_request_bodies(5000)))
        time.sleep(3)
        start_time = time.monotonic()
        baseline = engine.busy_s.value
        loaded_ms = measure_first_token_ms(stack)
        utilization = (engine.busy_s.value - baseline) / (time.monotonic() - start_time) / engine.max_concurrency
    print(
        f"first token after {idle_ms:.0f} ms idle, {loaded_ms:.0f} ms with the engine {utilization:.0%} busy: "
        f"{loaded_ms / idle_ms:.2f}x"
    )


def measure_recovery_pauses(model: ModelFixture) -> None:
    """Print the longest gap in eight streams when one of two workers, or the only jobs worker, is killed."""
    engine = MockEngineProcess(model.directory, " word" * 150, token_interval_s=0.02)

    def measure_longest_gap(stack: Stack, background: bool) -> float:
        events = stack.client.responses.create(model=engine.name, input="Hi", stream=True, background=background)
        arrivals = [(time.monotonic(), event.type) for event in events]
        assert arrivals[-1][1] == "response.completed"
        return max(later - earlier for (earlier, _), (later, _) in itertools.pairwise(arrivals))

    with run_stack(engine, extra_roles=("dispatch", "postprocess")) as stack, ThreadPoolExecutor(8) as pool:
        for role in ("dispatch", "postprocess", "jobs"):
            gaps = [pool.submit(measure_longest_gap, stack, role == "jobs") for _ in range(8)]
            time.sleep(1.5)
            kill_processes(stack.find_process(role))
            print(f"{role} killed: a pause of {max(gap.result() for gap in gaps):.1f} s")


SCENARIOS = {
    "faults": inject_faults,
    "rate": measure_throughput,
    "memory": measure_memory,
    "prefixes": measure_prefix_reuse,
    "sharing": measure_interactive_latency,
    "pauses": measure_recovery_pauses,
}


def main() -> None:
    if unknown_names := set(sys.argv[1:]) - SCENARIOS.keys():
        sys.exit(f"Unknown scenario {unknown_names.pop()!r}. Expected one of: {', '.join(SCENARIOS)}.")
    with tempfile.TemporaryDirectory() as model_directory:
        model = build_model(Path(model_directory))
        for name in sys.argv[1:] or SCENARIOS:
            print(f"{name}:", flush=True)
            SCENARIOS[name](model)


if __name__ == "__main__":
    main()
