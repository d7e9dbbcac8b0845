"""Runs the lines of one shard that have no result yet, and writes their results to the shard's journal."""

import asyncio
import time

from tokenbus.apis.batches.objects import get_result_type
from tokenbus.schemas.stored.batches import Batch, BatchCounts, BatchLine, LineResult, PartitionState, ShardEntry
from tokenbus.schemas.stored.jobs import ShardJob
from tokenbus.storage.batches import BatchStore
from tokenbus.workers.jobs.line_runner import LineRunner
from tokenbus.workers.jobs.retry_policy import ISOLATION_THRESHOLD, LineRetryState, should_isolate_shard
from tokenbus.workers.jobs.shard_journal import ShardJournal
from tokenbus.workers.jobs.sharding import get_line_rank

_JOURNAL_WRITE_INTERVAL_S = 0.25
_CANCELLATION_POLL_INTERVAL_S = 1


class ShardRunner:
    def __init__(self, store: BatchStore, line_runner: LineRunner, *, job: ShardJob, batch: Batch) -> None:
        self._store = store
        self._line_runner = line_runner
        self._job = job
        self._batch = batch
        self._journal = ShardJournal(store.open_shard_journal(job.tenant, job.id, job.shard_index))
        self._has_journaled_start = False
        self._isolates_all_lines = False

    async def run(self) -> BatchCounts | None:
        """Return the partition's counts including this shard, or None if the batch is cancelled or expires first."""
        job = self._job
        journal = self._journal
        lines = await self._store.load_shard(job.tenant, job.id, job.shard_index)
        await journal.load_new_entries()
        self._isolates_all_lines = should_isolate_shard(
            starts_without_progress=journal.starts_without_progress,
            has_isolated_attempts=bool(journal.isolated_attempt_counts),
        )
        pending_tasks = {
            asyncio.create_task(self._run_line(line, get_line_rank(job.shard_index, index)))
            for index, line in enumerate(lines)
            if line.number not in journal.results
        }
        last_poll_time = time.monotonic()
        try:
            while pending_tasks:
                finished_tasks, pending_tasks = await asyncio.wait(pending_tasks, timeout=_JOURNAL_WRITE_INTERVAL_S)
                if finished_tasks:
                    await self._store_results([task.result() for task in finished_tasks])
                if pending_tasks and time.monotonic() > last_poll_time + _CANCELLATION_POLL_INTERVAL_S:
                    last_poll_time = time.monotonic()
                    if not is_batch_running(await self._store.find(job.tenant, job.id)):
                        return None
                    if self._line_runner.has_no_ready_model:
                        self._store.job_queue.requeue_if_full("batch")
        finally:
            for task in pending_tasks:
                task.cancel()
        return self.count_results()

    def count_results(self) -> BatchCounts:
        """Return the counts of the partition's earlier shards plus those of this shard's journaled results."""
        counts = BatchCounts()
        counts.add(self._job.counts)
        for result in self._journal.results.values():
            counts.add(BatchCounts({get_result_type(result): 1}, result.usage))
        return counts

    async def _store_results(self, results: list[LineResult]) -> None:
        await self._journal.append_entry(ShardEntry(results=results))
        partition = PartitionState(shard_index=self._job.shard_index, counts=self.count_results())
        await self._store.put_partition(self._job.tenant, self._batch, partition)

    async def _run_line(self, line: BatchLine, rank: int) -> LineResult:
        async def record_start(retry_state: LineRetryState) -> None:
            if retry_state.is_isolated:
                # Another worker counts each entry as a failure, so an attempt that follows an outage adds none.
                if self._journal.isolated_attempt_counts[line.number] <= retry_state.isolated_failure_count:
                    await self._journal.append_entry(ShardEntry(isolated_line_number=line.number))
            elif not self._has_journaled_start:
                self._has_journaled_start = True
                await self._journal.append_entry(ShardEntry())

        failure_count = 0
        if self._isolates_all_lines:
            failure_count = ISOLATION_THRESHOLD + self._journal.isolated_attempt_counts[line.number]
        return await self._line_runner.run(line, rank=rank, failure_count=failure_count, on_start=record_start)


def is_batch_running(batch: Batch | None) -> bool:
    return batch is not None and batch.status == "in_progress" and time.time() < batch.expires
