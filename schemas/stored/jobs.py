"""The messages of the job queue."""

import msgspec

from tokenbus.schemas.stored.base import VersionedRecord
from tokenbus.schemas.stored.batches import Batch, BatchCounts


class _Job(VersionedRecord, kw_only=True):
    tenant: str
    id: str  # Of the response or batch.

    @property
    def deduplication_id(self) -> str:
        return self.id


class BackgroundJob(_Job, tag="background"):
    pass


class ValidationJob(_Job, tag="validation", kw_only=True):
    batch: Batch  # In its initial state.


class ShardJob(_Job, tag="slice", kw_only=True):
    shard_index: int = msgspec.field(name="slice")
    counts: BatchCounts = msgspec.field(name="tally")  # Of the earlier shards in this shard's partition.

    @property
    def deduplication_id(self) -> str:
        return f"{self.id}.{self.shard_index}"


type Job = BackgroundJob | ValidationJob | ShardJob
