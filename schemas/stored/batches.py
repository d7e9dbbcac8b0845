"""Stored files and batches.

A batch's lines are split into shards, each of which runs as one job. A partition is every Nth shard, and has one shard
in the job queue at a time.
"""

from typing import Literal

import msgspec

from tokenbus.schemas.error_codes import BatchErrorCode
from tokenbus.schemas.stored.base import VersionedRecord
from tokenbus.schemas.stored.tokens import Usage

MAX_RETENTION_S = 30 * 86400  # Of batches, and the default for their input and output files.
_EXPIRING_PURPOSES = ("batch", "batch_output")

type BatchStatus = Literal[
    "validating", "failed", "in_progress", "finalizing", "completed", "expired", "cancelling", "cancelled"
]
type ResultType = Literal["succeeded", "errored", "canceled", "expired"]


class StoredFile(VersionedRecord, kw_only=True):
    id: str
    name: str
    purpose: str
    media_type: str
    size: int
    created: int
    # If the client requested no expiry, this is `created` plus MAX_RETENTION_S. Read `expires_at` instead.
    expires: int
    is_expiry_requested: bool = False

    @property
    def expires_at(self) -> int | None:
        """The time at which the file expires, or None if it is kept until it is deleted."""
        # Records of earlier releases lack `is_expiry_requested`, so only their retention shows a requested expiry.
        has_default_retention = not self.is_expiry_requested and self.expires == self.created + MAX_RETENTION_S
        return None if has_default_retention and self.purpose not in _EXPIRING_PURPOSES else self.expires

    def is_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now


class BatchCounts(msgspec.Struct):
    result_counts: dict[ResultType, int] = msgspec.field(default={}, name="fates")
    usage: Usage = msgspec.field(default_factory=Usage)

    def add(self, other: BatchCounts) -> None:
        self.usage += other.usage
        for result_type, count in other.result_counts.items():
            self.result_counts[result_type] = self.result_counts.get(result_type, 0) + count


class LineError(msgspec.Struct):
    code: BatchErrorCode
    message: str
    line: int | None = None
    param: str | None = None


class Batch(VersionedRecord, kw_only=True):
    id: str
    endpoint: str
    input_file_id: str = msgspec.field(name="input_file")
    completion_window: str = msgspec.field(name="window")
    created: int
    expires: int
    output_retention_s: int = msgspec.field(default=MAX_RETENTION_S, name="outputs_kept_s")
    metadata: dict[str, str] | None = None
    # The models that the ingress had seen. A jobs worker that started while an engine was down has seen fewer.
    known_models: list[str] = []
    status: BatchStatus = "validating"
    status_timestamps: dict[BatchStatus, int] = msgspec.field(default={}, name="reached")
    errors: list[LineError] = []
    model: str | None = None
    line_count: int = msgspec.field(default=0, name="lines")
    shard_count: int = msgspec.field(default=0, name="slices")
    partition_count: int = msgspec.field(default=0, name="lanes")
    counts: BatchCounts | None = msgspec.field(default=None, name="tally")  # Set at finalization, with the files.
    output_file: StoredFile | None = None
    error_file: StoredFile | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in ("failed", "completed", "expired", "cancelled")

    def is_past_retention(self, now: float) -> bool:
        return self.created + MAX_RETENTION_S <= now

    @property
    def is_anthropic(self) -> bool:
        return self.id.startswith("msgbatch_")


class BatchLine(msgspec.Struct):
    number: int  # The line number in the input file.
    custom_id: str
    body: bytes


class LineResult(msgspec.Struct):
    number: int
    status: int
    body: bytes
    usage: Usage = msgspec.field(default_factory=Usage)


class ShardEntry(VersionedRecord, kw_only=True):
    """An entry of a shard's journal. Without `results`, it records that a worker started the shard or one line."""

    results: list[LineResult] = []
    isolated_line_number: int | None = msgspec.field(default=None, name="alone")


class PartitionState(VersionedRecord, kw_only=True):
    """A partition's current shard, and its counts up to and including that shard."""

    shard_index: int = msgspec.field(name="slice")
    counts: BatchCounts = msgspec.field(name="tally")
    is_done: bool = msgspec.field(default=False, name="done")
