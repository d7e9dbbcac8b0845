"""Validates a batch's input file, stores its lines as shards, and enqueues the first shard of each partition.

A partition is a sequence of shards that run one after another.
"""

import asyncio
import tempfile
from http import HTTPStatus

from tokenbus.apis.batches.file_format import FileFormatError, convert_to_plain_text
from tokenbus.apis.batches.input_file import ValidationResult, read_line, validate_input_file
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.settings import Settings
from tokenbus.schemas.stored.batches import Batch, BatchCounts, LineError
from tokenbus.schemas.stored.jobs import ShardJob
from tokenbus.storage.batches import BatchStore, set_batch_status
from tokenbus.storage.object_store import ObjectMissingError
from tokenbus.workers.jobs.sharding import count_partitions, split_into_shards

_STORAGE_EXHAUSTED = LineError(
    "storage_exhausted", "The store has no space for the batch's lines. Delete files, or split the batch."
)


async def validate_batch(store: BatchStore, tenant: str, batch: Batch, *, settings: Settings) -> None:
    """Start `batch`, or mark it as failed if its input is invalid. Safe to repeat when the job is redelivered."""
    if not batch.shard_count:
        validation, shard_count = await _shard_input_file(store, tenant, batch, settings=settings)
        updated_batch = await store.update_batch(
            tenant, batch.id, lambda stored_batch: _record_validation(stored_batch, validation, shard_count)
        )
        if updated_batch is None or updated_batch.has_ended:
            return
        batch = updated_batch
    for shard_index in range(batch.partition_count):
        job = ShardJob(tenant=tenant, id=batch.id, shard_index=shard_index, counts=BatchCounts())
        await store.job_queue.enqueue_job(job)


async def _shard_input_file(
    store: BatchStore, tenant: str, batch: Batch, *, settings: Settings
) -> tuple[ValidationResult, int]:
    """Validate the input file, and store its shards if it is valid. Return the result and the shard count."""
    with tempfile.TemporaryFile() as file:
        try:
            with tempfile.TemporaryFile() as uploaded_file:
                async for chunk in store.files.read_chunks(tenant, batch.input_file_id):
                    uploaded_file.write(chunk)
                await asyncio.to_thread(convert_to_plain_text, uploaded_file, file, settings.max_file_bytes)
        except FileFormatError as format_error:
            return ValidationResult(locations=[], errors=[LineError("invalid_file_format", str(format_error))]), 0
        except ObjectMissingError:
            error = LineError("missing_file", "The input file's content is missing from the store.")
            return ValidationResult(locations=[], errors=[error]), 0
        validation = await asyncio.to_thread(validate_input_file, file, batch.endpoint, settings.max_batch_lines)
        locations_by_shard = [] if validation.errors else list(split_into_shards(validation.locations))
        shards = ([read_line(file, location) for location in locations] for locations in locations_by_shard)
        try:
            await store.put_shards(tenant, batch.id, shards)
        except ApiError as error:
            if error.info.status != HTTPStatus.INSUFFICIENT_STORAGE:
                raise
            # No client can delete the shards or the pinned file, so they would keep the store full. If it is full
            # without the shards too, the failure cannot be recorded, and the job is redelivered.
            await store.delete_shards(tenant, batch.id, len(locations_by_shard))
            return ValidationResult(locations=[], errors=[_STORAGE_EXHAUSTED]), 0
    return validation, len(locations_by_shard)


def _record_validation(batch: Batch, validation: ValidationResult, shard_count: int) -> None:
    # Another worker may have recorded its result. That stands, unless this worker has deleted the shards.
    if batch.has_ended or (batch.shard_count and _STORAGE_EXHAUSTED not in validation.errors):
        return
    if validation.errors:
        batch.errors = validation.errors
        set_batch_status(batch, "failed")
        return
    batch.line_count = len(validation.locations)
    batch.model = validation.model
    batch.shard_count = shard_count
    batch.partition_count = count_partitions(shard_count)
    if batch.status == "validating":
        set_batch_status(batch, "in_progress")
