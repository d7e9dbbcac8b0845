from concurrent.futures import Future
from random import Random

import pytest

from tokenbus.schemas.membership import EngineLoad
from tokenbus.workers.jobs.scheduling_policy import (
    SLOT_ROTATION_INTERVAL_S,
    SlotQueue,
    compute_worker_share,
    count_spare_slots,
)

MODEL = "model"


def create_queue(**limits_by_engine):
    queue = SlotQueue()
    queue.slot_limits = {MODEL: limits_by_engine}
    return queue


def add_line(queue, *, batch_id="batch", rank=0, is_isolated=False):
    """Queue a batch line, and return a future that resolves to an engine's URL when the line gets a slot."""
    future = Future()
    queue.add_waiter(future, model=MODEL, batch_id=batch_id, rank=rank, is_isolated=is_isolated)
    return future


def compute_shares(spare_slots, worker_count, now):
    return [
        compute_worker_share(spare_slots, worker_index=index, worker_count=worker_count, now=now)
        for index in range(worker_count)
    ]


@pytest.mark.parametrize(
    ("capacity", "interactive_counts", "expected"), [(64, [0], 56), (64, [10, 6], 40), (4, [0], 3), (1, [0], 1)]
)
def test_spare_slots_exclude_reserve_and_interactive_requests(capacity, interactive_counts, expected):
    loads = [
        EngineLoad(model=MODEL, capacity=capacity, interactive_count=count, batch_count=5)
        for count in interactive_counts
    ]
    assert count_spare_slots(loads) == expected


def test_shares_sum_to_spare_slots_and_differ_by_at_most_one():
    random = Random(0)
    for _ in range(300):
        spare_slots = random.randint(-5, 40)
        shares = compute_shares(spare_slots, random.randint(1, 12), now=random.uniform(0, 1e9))
        assert sum(shares) == max(spare_slots, 0)
        assert max(shares) - min(shares) <= 1


def test_single_slot_rotates_through_all_workers():
    shares_by_interval = [compute_shares(1, 3, now=index * SLOT_ROTATION_INTERVAL_S) for index in range(3)]
    assert sorted(shares_by_interval) == [[0, 0, 1], [0, 1, 0], [1, 0, 0]]


def test_batches_alternate_and_lowest_rank_starts_first():
    queue = create_queue(engine=10)
    start_order = []
    for line in [("a", 2), ("a", 0), ("a", 1), ("b", 1), ("b", 0)]:
        future = add_line(queue, batch_id=line[0], rank=line[1])
        future.add_done_callback(lambda _, line=line: start_order.append(line))
    queue.grant_slots()
    assert start_order == [("a", 0), ("b", 0), ("a", 1), ("b", 1), ("a", 2)]


def test_cancelled_line_is_skipped_and_engine_with_most_free_slots_is_selected():
    queue = create_queue(small=1, large=3)
    add_line(queue).cancel()
    future = add_line(queue)
    queue.grant_slots()
    assert future.result(timeout=0) == "large"
    assert queue.running_counts.total() == 1


@pytest.mark.parametrize("seed", range(10))
def test_every_line_starts_within_limits_and_isolated_lines_never_overlap_others(seed):
    random = Random(seed)
    limits = {"first": random.randint(1, 4), "second": random.randint(0, 4)}
    queue = create_queue(**limits)
    isolation_by_future = {}
    for rank in range(40):
        is_isolated = random.random() < 0.2
        future = add_line(queue, batch_id=random.choice("abc"), rank=rank, is_isolated=is_isolated)
        isolation_by_future[future] = is_isolated
    while isolation_by_future:
        queue.grant_slots()
        running_futures = [future for future in isolation_by_future if future.done()]
        assert running_futures
        assert len(running_futures) == 1 or not any(isolation_by_future[future] for future in running_futures)
        for engine_url, limit in limits.items():
            assert sum(future.result() == engine_url for future in running_futures) <= limit
        finished_future = random.choice(running_futures)
        del isolation_by_future[finished_future]
        queue.release_slot(finished_future.result())
    assert not queue.has_waiters(MODEL)
