from itertools import chain, pairwise
from random import Random

import pytest

from tokenbus.apis.batches.input_file import LineLocation
from tokenbus.workers.jobs import sharding
from tokenbus.workers.jobs.sharding import MAX_PARTITIONS, MAX_SHARD_BYTES, MAX_SHARD_LINES


def make_locations(sizes):
    return [LineLocation(prefix_key=b"", line_number=number, offset=0, size=size) for number, size in enumerate(sizes)]


def count_bytes(shard):
    return sum(location.size for location in shard)


@pytest.mark.parametrize(
    ("sizes", "expected_line_counts"),
    [
        ([1] * MAX_SHARD_LINES, [MAX_SHARD_LINES]),
        ([1] * (MAX_SHARD_LINES + 1), [MAX_SHARD_LINES, 1]),
        ([MAX_SHARD_BYTES - 1, 1, 1], [2, 1]),
        ([MAX_SHARD_BYTES + 1, 1, MAX_SHARD_BYTES + 1], [1, 1, 1]),
    ],
)
def test_shard_ends_at_line_limit_or_byte_limit(sizes, expected_line_counts):
    assert [len(shard) for shard in sharding.split_into_shards(make_locations(sizes))] == expected_line_counts


@pytest.mark.parametrize("seed", range(10))
def test_shards_preserve_order_and_are_as_large_as_limits_allow(seed):
    random = Random(seed)
    max_size = random.choice([100, MAX_SHARD_BYTES // 30, MAX_SHARD_BYTES * 2])
    locations = make_locations(random.randint(1, max_size) for _ in range(300))
    shards = list(sharding.split_into_shards(locations))
    assert list(chain.from_iterable(shards)) == locations
    for shard in shards:
        assert 1 <= len(shard) <= MAX_SHARD_LINES
        assert len(shard) == 1 or count_bytes(shard) <= MAX_SHARD_BYTES
    for shard, next_shard in pairwise(shards):
        assert len(shard) == MAX_SHARD_LINES or count_bytes(shard) + next_shard[0].size > MAX_SHARD_BYTES


def test_line_rank_increases_across_shard_boundary():
    assert sharding.get_line_rank(0, 0) < sharding.get_line_rank(0, MAX_SHARD_LINES - 1) < sharding.get_line_rank(1, 0)


@pytest.mark.parametrize("shard_count", [1, MAX_PARTITIONS - 1, MAX_PARTITIONS, MAX_PARTITIONS + 1, 1000])
def test_partitions_cover_each_shard_once(shard_count):
    partition_count = sharding.count_partitions(shard_count)
    assert partition_count <= MAX_PARTITIONS
    visited_indexes = []
    for partition_index in range(partition_count):
        index = partition_index
        while index is not None:
            assert index % partition_count == partition_index
            visited_indexes.append(index)
            index = sharding.get_next_shard_index(index, shard_count=shard_count, partition_count=partition_count)
    assert sorted(visited_indexes) == list(range(shard_count))
