"""Writes a batch's output and error files, with one entry for each of its lines. Every step is idempotent."""

import tempfile
from typing import IO

from tokenbus.apis.batches.objects import encode_result_line, get_result_type
from tokenbus.schemas.stored.batches import Batch, BatchCounts, ResultType, StoredFile
from tokenbus.schemas.stored.tokens import Usage
from tokenbus.storage.batches import BatchStore, set_batch_status
from tokenbus.workers.jobs.shard_journal import ShardJournal


async def finalize_batch(store: BatchStore, tenant: str, batch_id: str) -> None:
    batch = await store.update_batch(tenant, batch_id, _mark_finalizing)
    if batch and batch.counts is None:
        batch = await _write_result_files(store, tenant, batch)
    if batch is None or batch.has_ended:  # Publishing again would restore files that the client has deleted.
        await store.delete_work_state(tenant, batch_id)
        return
    if not batch.is_anthropic:  # A message batch's files are internal, and never appear in the Files API.
        for file in filter(None, (batch.output_file, batch.error_file)):
            await store.files.publish(tenant, file)
    await store.update_batch(tenant, batch_id, _set_final_status)
    await store.delete_work_state(tenant, batch_id)


def _mark_finalizing(batch: Batch) -> None:
    if batch.status == "in_progress":
        set_batch_status(batch, "finalizing")


def _set_final_status(batch: Batch) -> None:
    if batch.status == "cancelling":
        set_batch_status(batch, "cancelled")
    elif batch.status == "finalizing":
        has_expired_lines = batch.counts is not None and "expired" in batch.counts.result_counts
        set_batch_status(batch, "expired" if has_expired_lines else "completed")


async def _write_result_files(store: BatchStore, tenant: str, batch: Batch) -> Batch | None:
    """Upload the result files and attach them to `batch`. Return the updated batch, or None if it was deleted."""

    async def upload_file(file: IO[bytes], name_suffix: str) -> StoredFile | None:
        if file.tell() == 0:
            return None
        return await store.files.upload(
            tenant,
            file,
            name=f"{batch.id}_{name_suffix}.jsonl",
            purpose="batch_output",
            media_type="application/jsonl",
            retention_s=batch.output_retention_s,
        )

    missing_result_type: ResultType = "canceled" if batch.status == "cancelling" else "expired"
    counts = BatchCounts()
    with tempfile.TemporaryFile() as output_lines, tempfile.TemporaryFile() as error_lines:
        for shard_index in range(batch.shard_count):
            journal = ShardJournal(store.open_shard_journal(tenant, batch.id, shard_index))
            await journal.load_new_entries()
            for line in await store.load_line_ids(tenant, batch.id, shard_index):
                result = journal.results.get(line.number)
                result_type = get_result_type(result) if result else missing_result_type
                counts.add(BatchCounts({result_type: 1}, result.usage if result else Usage()))
                destination = output_lines if result_type == "succeeded" or batch.is_anthropic else error_lines
                destination.write(encode_result_line(batch, line, result=result, result_type=result_type))
        output_file = await upload_file(output_lines, "output")
        error_file = await upload_file(error_lines, "error")

    def attach_files(stored_batch: Batch) -> None:
        if stored_batch.counts is None:
            stored_batch.counts = counts
            stored_batch.output_file = output_file
            stored_batch.error_file = error_file

    updated_batch = await store.update_batch(tenant, batch.id, attach_files)
    attached_files = (updated_batch.output_file, updated_batch.error_file) if updated_batch else ()
    for file in (output_file, error_file):
        if file and file not in attached_files:  # Another worker attached its files first, or the batch was deleted.
            await store.files.delete(tenant, file.id)
    return updated_batch
