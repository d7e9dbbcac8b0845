"""Splits a batch's lines into shards, and its shards into partitions. No I/O."""

from collections.abc import Iterable, Iterator

from tokenbus.apis.batches.input_file import LineLocation

MAX_SHARD_LINES = 64
MAX_SHARD_BYTES = 256 * 1024
# Each partition has one shard in the job queue at a time, so a later batch never waits for all of an earlier one.
MAX_PARTITIONS = 32


def split_into_shards(locations: Iterable[LineLocation]) -> Iterator[list[LineLocation]]:
    """Yield `locations` in order, in shards. A line larger than MAX_SHARD_BYTES gets its own shard."""
    shard: list[LineLocation] = []
    shard_bytes = 0
    for location in locations:
        if shard and (len(shard) == MAX_SHARD_LINES or shard_bytes + location.size > MAX_SHARD_BYTES):
            yield shard
            shard = []
            shard_bytes = 0
        shard.append(location)
        shard_bytes += location.size
    yield shard


def count_partitions(shard_count: int) -> int:
    """Return the number of partitions. Partition N starts with shard N."""
    return min(shard_count, MAX_PARTITIONS)


def get_next_shard_index(shard_index: int, *, shard_count: int, partition_count: int) -> int | None:
    """Return the shard that follows `shard_index` in its partition, or None if there is none."""
    next_shard_index = shard_index + partition_count
    return next_shard_index if next_shard_index < shard_count else None


def get_line_rank(shard_index: int, index_in_shard: int) -> int:
    """Return a sort key that orders the lines of a batch as they were passed to split_into_shards()."""
    return shard_index * MAX_SHARD_LINES + index_in_shard
