"""Deletes expired files and batches, and the data that interrupted operations have left. Their buckets have no TTL."""

from tokenbus.schemas.stored.batches import Batch
from tokenbus.storage import keys
from tokenbus.storage.batches import BatchStore
from tokenbus.storage.files import PIN_SEGMENT

# Data that nothing refers to is kept this long after its last write, because its writer may still be running.
ORPHAN_GRACE_PERIOD_S = 3600


async def clean_up_batches(store: BatchStore, *, now: float) -> None:
    """Run one cleanup pass. Several workers may do so concurrently."""
    cutoff_time = now - ORPHAN_GRACE_PERIOD_S
    await store.files.remove_ttls()
    await store.files.delete_expired(now)
    # Batches are read before file metadata, because a batch publishes its result files before it ends.
    batch_files = await _delete_expired_batches(store, now)
    await _delete_orphaned_work_state(store, cutoff_time)
    await store.files.delete_orphaned_content(cutoff_time, batch_files)


async def _delete_expired_batches(store: BatchStore, now: float) -> set[tuple[str, str]]:
    """Return the (tenant, file id) pairs that the remaining batches need."""
    bucket = store.files.metadata_bucket
    batch_files = set()
    for key in await bucket.list_child_keys(keys.ALL_TENANTS_BATCH_PREFIX):
        batch = await bucket.load_record(key, Batch)
        if batch is None or batch.is_past_retention(now):  # None is the delete marker of an earlier release.
            await bucket.delete(key)
        else:
            batch_files |= {(keys.parse_tenant(key), file_id) for file_id in _list_needed_file_ids(batch)}
    return batch_files


def _list_needed_file_ids(batch: Batch) -> list[str]:
    if batch.has_ended and not batch.is_anthropic:
        return []
    if not batch.shard_count:  # An earlier release did not pin the input file.
        return [batch.input_file_id]
    return [file.id for file in (batch.output_file, batch.error_file) if file]


async def _delete_orphaned_work_state(store: BatchStore, cutoff_time: float) -> None:
    bucket = store.files.metadata_bucket
    keys_by_batch: dict[tuple[str, str], list[str]] = {}
    for key in await bucket.list_descendant_keys(keys.ALL_TENANTS_WORK_STATE_PREFIX):
        keys_by_batch.setdefault((keys.parse_tenant(key), keys.parse_work_state_batch_id(key)), []).append(key)
    for (tenant, batch_id), work_keys in keys_by_batch.items():
        batch = await store.find(tenant, batch_id)
        if batch and not batch.has_ended:
            continue
        # A pin is written before its batch.
        pins = [await bucket.get(key) for key in work_keys if keys.parse_record_id(key) == PIN_SEGMENT]
        if batch or all(pin and pin.written_at < cutoff_time for pin in pins):
            await store.delete_work_state(tenant, batch_id)
