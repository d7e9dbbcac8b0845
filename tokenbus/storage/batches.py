"""Stores batches and their work state: shards, partition states and journals."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable

import msgspec

from tokenbus.schemas.errors import ApiError, make_bad_request_error, quote_text
from tokenbus.schemas.ids import is_ordered_id
from tokenbus.schemas.stored.batches import (
    Batch,
    BatchCounts,
    BatchLine,
    BatchStatus,
    PartitionState,
    ShardEntry,
)
from tokenbus.schemas.stored.jobs import ValidationJob
from tokenbus.schemas.stored.journals import StepEntry
from tokenbus.storage import keys
from tokenbus.storage.files import FileStore
from tokenbus.storage.job_queue import JobQueue
from tokenbus.storage.journal import Journal
from tokenbus.storage.keys import BatchWorkKeys
from tokenbus.storage.kv_store import ABSENT_REVISION, RevisionConflictError

_encode = msgspec.msgpack.encode


def set_batch_status(batch: Batch, status: BatchStatus) -> None:
    batch.status = status
    batch.status_timestamps[status] = int(time.time())


class BatchStore:
    def __init__(self, files: FileStore, job_queue: JobQueue) -> None:
        self.files = files
        self.job_queue = job_queue
        self._bucket = files.metadata_bucket

    async def create(self, tenant: str, batch: Batch) -> None:
        """Store `batch`, or raise a 400 if its input file does not exist. Deleting the file afterward has no effect.

        Its job is enqueued first, so that a crash cannot leave a batch that never runs.
        """
        await self._require_input_file(tenant, batch)  # Before its id becomes part of a key.
        try:
            await self.files.add_pin(tenant, batch.input_file_id, batch.id)
            await self._require_input_file(tenant, batch)
            await self.job_queue.enqueue_job(ValidationJob(tenant=tenant, id=batch.id, batch=batch))
            await self._create_record(keys.make_batch_key(tenant, batch.id), batch)
        except ApiError:
            await self.release_input_file(tenant, batch)
            raise

    async def _require_input_file(self, tenant: str, batch: Batch) -> None:
        # A message batch's input file is never published, so no client can delete it.
        if not batch.is_anthropic and await self.files.find(tenant, batch.input_file_id) is None:
            message = f"No file has the id {quote_text(batch.input_file_id)}."
            raise make_bad_request_error(message, "input_file_id", "file_not_found")

    async def release_input_file(self, tenant: str, batch: Batch) -> None:
        await self.files.release_pin(tenant, batch.input_file_id, batch.id)

    async def complete_creation(self, tenant: str, batch: Batch) -> None:
        """Store `batch` if create() was interrupted after it enqueued the job.

        A deleted message batch has no input file, so a redelivered job does not restore it.
        """
        if await self.files.has_content(tenant, batch.input_file_id):
            await self._create_record(keys.make_batch_key(tenant, batch.id), batch)

    async def find(self, tenant: str, batch_id: str) -> Batch | None:
        """Return the batch, or None if it does not exist or its retention period has ended."""
        if not is_ordered_id(batch_id):
            return None
        batch = await self._bucket.load_record(keys.make_batch_key(tenant, batch_id), Batch)
        return batch if batch and not batch.is_past_retention(time.time()) else None

    async def list_ids(self, tenant: str) -> list[str]:
        batch_keys = await self._bucket.list_child_keys(keys.make_batch_prefix(tenant))
        return [keys.parse_record_id(key) for key in batch_keys]

    async def list_unfinished(self) -> AsyncIterator[tuple[str, Batch]]:
        """Yield (tenant, batch) for the unfinished batches of all tenants."""
        for key in await self._bucket.list_child_keys(keys.ALL_TENANTS_BATCH_PREFIX):
            batch = await self._bucket.load_record(key, Batch)
            if batch and not batch.has_ended:
                yield keys.parse_tenant(key), batch

    async def update_batch(self, tenant: str, batch_id: str, edit: Callable[[Batch], None]) -> Batch | None:
        """Atomically apply `edit`, which may run several times. Return None if the batch does not exist."""

        async def apply_edit(batch: Batch | None) -> Batch | None:
            if batch:
                edit(batch)
            return batch

        stored = await self._bucket.update_record(keys.make_batch_key(tenant, batch_id), Batch, apply_edit)
        return stored.record if stored else None

    async def delete(self, tenant: str, batch_id: str) -> None:
        await self._bucket.delete(keys.make_batch_key(tenant, batch_id))

    async def load_counts(self, tenant: str, batch: Batch) -> BatchCounts:
        """Return the final counts of `batch` if it has them, and otherwise the sum over its partitions."""
        if batch.counts:
            return batch.counts
        total_counts = BatchCounts()
        for partition in await self.load_partitions(tenant, batch):
            if partition:
                total_counts.add(partition.counts)
        return total_counts

    async def load_partitions(self, tenant: str, batch: Batch) -> list[PartitionState | None]:
        return await asyncio.gather(
            *(self.load_partition(tenant, batch, index) for index in range(batch.partition_count))
        )

    async def load_partition(self, tenant: str, batch: Batch, shard_index: int) -> PartitionState | None:
        """Return the state of the partition that contains `shard_index`, or None if none is stored yet."""
        return await self._bucket.load_record(_make_partition_key(tenant, batch, shard_index), PartitionState)

    async def put_partition(self, tenant: str, batch: Batch, partition: PartitionState) -> None:
        """Store `partition`, unless another worker has stored a later state."""

        async def replace_if_later(stored: PartitionState | None) -> PartitionState | None:
            return None if stored and _get_progress(stored) >= _get_progress(partition) else partition

        key = _make_partition_key(tenant, batch, partition.shard_index)
        await self._bucket.update_record(key, PartitionState, replace_if_later)

    async def put_shards(self, tenant: str, batch_id: str, shards: Iterable[list[BatchLine]]) -> None:
        """Store `shards` and their line ids. Existing records, from a redelivered job, are identical and are kept."""
        work_keys = BatchWorkKeys(tenant, batch_id)
        line_ids_by_shard = []
        for shard_index, lines in enumerate(shards):
            await self._create_record(work_keys.make_shard_key(shard_index), lines)
            line_ids_by_shard.append([BatchLine(line.number, line.custom_id, body=b"") for line in lines])
        # The broker reads whole storage blocks. If ids and shards alternated, reading ids would load the bodies too.
        for shard_index, line_ids in enumerate(line_ids_by_shard):
            await self._create_record(work_keys.make_line_ids_key(shard_index), line_ids)

    async def delete_shards(self, tenant: str, batch_id: str, shard_count: int) -> None:
        work_keys = BatchWorkKeys(tenant, batch_id)
        for shard_index in range(shard_count):
            await self._bucket.delete(work_keys.make_shard_key(shard_index))
            await self._bucket.delete(work_keys.make_line_ids_key(shard_index))

    async def load_shard(self, tenant: str, batch_id: str, shard_index: int) -> list[BatchLine]:
        key = BatchWorkKeys(tenant, batch_id).make_shard_key(shard_index)
        return await self._bucket.load_record(key, list[BatchLine]) or []

    async def load_line_ids(self, tenant: str, batch_id: str, shard_index: int) -> list[BatchLine]:
        """Return the lines of the shard, with empty bodies."""
        key = BatchWorkKeys(tenant, batch_id).make_line_ids_key(shard_index)
        return await self._bucket.load_record(key, list[BatchLine]) or []

    def open_shard_journal(self, tenant: str, batch_id: str, shard_index: int) -> Journal[ShardEntry]:
        prefix = BatchWorkKeys(tenant, batch_id).make_shard_journal_prefix(shard_index)
        return Journal(self._bucket, prefix, ShardEntry)

    def open_step_journal(self, tenant: str, batch_id: str, line_number: int) -> Journal[StepEntry]:
        prefix = BatchWorkKeys(tenant, batch_id).make_step_journal_prefix(line_number)
        return Journal(self._bucket, prefix, StepEntry)

    async def delete_work_state(self, tenant: str, batch_id: str) -> None:
        await self._bucket.delete_descendants(BatchWorkKeys(tenant, batch_id).prefix)

    async def _create_record(self, key: str, record: Batch | list[BatchLine]) -> None:
        """Store `record`, unless `key` exists."""
        with contextlib.suppress(RevisionConflictError):
            await self._bucket.put(key, _encode(record), revision=ABSENT_REVISION)


def _make_partition_key(tenant: str, batch: Batch, shard_index: int) -> str:
    return BatchWorkKeys(tenant, batch.id).make_partition_key(shard_index % batch.partition_count)


def _get_progress(partition: PartitionState) -> tuple[bool, int, int]:
    """Return a sort key that orders the states of one partition from earliest to latest."""
    return partition.is_done, partition.shard_index, sum(partition.counts.result_counts.values())
