"""The jobs role: consumes the job queue, and runs background responses and batches."""

import asyncio
import logging
import time

from prometheus_client import Gauge

from tokenbus.bus import subjects
from tokenbus.bus.node import Node
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.membership import Heartbeat
from tokenbus.schemas.settings import Settings
from tokenbus.schemas.stored.batches import Batch, PartitionState
from tokenbus.schemas.stored.jobs import BackgroundJob, Job, ShardJob, ValidationJob
from tokenbus.service.components import create_components
from tokenbus.storage.batch_cleanup import clean_up_batches
from tokenbus.workers.jobs.background import BackgroundRunner
from tokenbus.workers.jobs.finalization import finalize_batch
from tokenbus.workers.jobs.line_runner import LineRunner
from tokenbus.workers.jobs.scheduler import BatchScheduler
from tokenbus.workers.jobs.shard_runner import ShardRunner, is_batch_running
from tokenbus.workers.jobs.sharding import get_next_shard_index
from tokenbus.workers.jobs.validation import validate_batch

log = logging.getLogger(__name__)

# The maximum numbers of background responses and of batch jobs that one worker runs concurrently.
MAX_CONCURRENT_BACKGROUND_JOBS = 256
MAX_CONCURRENT_BATCH_JOBS = 256
_CLEANUP_INTERVAL_S = 600
# How long a drain waits for background jobs that have no running request. One that awaits an engine is redelivered.
_COMMIT_TIMEOUT_S = 2.0

QUEUED_JOBS = Gauge(
    "tokenbus_queued_jobs", "Background responses and batch shards that are queued or running, fleet-wide"
)


class JobsWorker:
    def __init__(self, node: Node, settings: Settings) -> None:
        self._node = node
        self._components = create_components(node, settings)
        self._store = self._components.stores.batches
        self._scheduler = BatchScheduler(node)
        self._settings = settings
        self._line_runners: set[LineRunner] = set()  # Of the running shards.
        self._background_job_count = 0
        self._commit_deadline: float | None = None
        self.handle_message = self._components.coordinator.handle_message
        node.telemetry.scrape_starting.connect(self._update_metrics)
        node.membership.heartbeat_sending.connect(self._report_waiting_batches)
        node.joined.connect(self._consume_jobs)

    @property
    def is_idle(self) -> bool:
        now = time.monotonic()
        if not self._components.coordinator.is_idle:
            self._commit_deadline = now + _COMMIT_TIMEOUT_S
            return False
        # A background response whose generation has ended still has to commit its outcome.
        if self._commit_deadline is None:
            self._commit_deadline = now + _COMMIT_TIMEOUT_S
        return not self._background_job_count or now >= self._commit_deadline

    async def _update_metrics(self) -> None:
        stream_info = await self._node.connection.jetstream.stream_info(subjects.JOBS_STREAM)
        QUEUED_JOBS.set(stream_info.state.messages)

    def _report_waiting_batches(self, heartbeat: Heartbeat) -> None:
        heartbeat.batch_waiting_reasons = {
            runner.batch_id: reason for runner in self._line_runners if (reason := runner.get_waiting_reason())
        }

    async def _consume_jobs(self) -> None:
        job_queue = self._store.job_queue
        await asyncio.gather(
            job_queue.consume_jobs("background", self._run_job, MAX_CONCURRENT_BACKGROUND_JOBS),
            job_queue.consume_jobs("batch", self._run_job, MAX_CONCURRENT_BATCH_JOBS),
            self._run_cleanup(),
        )

    async def _run_job(self, job: Job) -> None:
        if isinstance(job, BackgroundJob):
            self._background_job_count += 1
            try:
                await self._run_background_job(job)
            finally:
                self._background_job_count -= 1
            return
        if isinstance(job, ValidationJob):
            await self._store.complete_creation(job.tenant, job.batch)
        batch = await self._store.find(job.tenant, job.id)
        if batch is None or batch.has_ended:
            await self._store.delete_work_state(job.tenant, job.id)
        elif isinstance(job, ValidationJob):
            await validate_batch(self._store, job.tenant, batch, settings=self._settings)
        else:
            await self._run_shard(job, batch)
        if isinstance(job, ValidationJob):
            await self._store.release_input_file(job.tenant, job.batch)

    async def _run_background_job(self, job: BackgroundJob) -> None:
        components = self._components
        await components.stores.responses.ensure_buckets()
        await BackgroundRunner(
            job,
            service=components.requests,
            background=components.background,
            store=components.stores.responses,
            job_queue=components.stores.job_queue,
            router=components.coordinator.router,
        ).run()

    async def _run_shard(self, job: ShardJob, batch: Batch) -> None:
        """Run the shard and enqueue the next one of its partition. Finalize `batch` when all partitions are done."""
        store = self._store
        tenant = job.tenant
        partition = await store.load_partition(tenant, batch, job.shard_index)
        if partition and partition.shard_index > job.shard_index:
            return  # A redelivery of a finished shard.
        line_runner = LineRunner(
            self._components.requests,
            self._scheduler,
            store=store,
            router=self._components.coordinator.router,
            membership=self._node.membership,
            tenant=tenant,
            batch=batch,
        )
        shard_runner = ShardRunner(store, line_runner, job=job, batch=batch)
        self._line_runners.add(line_runner)
        try:
            counts = await shard_runner.run() if is_batch_running(batch) else None
        finally:
            self._line_runners.remove(line_runner)
        next_shard_index = get_next_shard_index(
            job.shard_index, shard_count=batch.shard_count, partition_count=batch.partition_count
        )
        if counts is not None and next_shard_index is not None:
            next_job = ShardJob(tenant=tenant, id=job.id, shard_index=next_shard_index, counts=counts)
            await store.job_queue.enqueue_job(next_job)
            return
        final_state = PartitionState(shard_index=job.shard_index, counts=shard_runner.count_results(), is_done=True)
        await store.put_partition(tenant, batch, final_state)
        if all(state and state.is_done for state in await store.load_partitions(tenant, batch)):
            await finalize_batch(store, tenant, job.id)

    async def _run_cleanup(self) -> None:
        while True:
            try:
                await clean_up_batches(self._store, now=time.time())
            except ApiError as error:
                log.warning("the cleanup of files and batches failed, and will be retried: %s", error)
            await asyncio.sleep(_CLEANUP_INTERVAL_S)
