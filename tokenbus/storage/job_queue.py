"""A JetStream work queue with at-least-once delivery: a job stays in it until a worker acknowledges it."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Literal

import msgspec
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from tokenbus.bus import subjects
from tokenbus.bus.connection import BROKER_ERRORS, Connection
from tokenbus.schemas.stored.jobs import BackgroundJob, Job
from tokenbus.storage.jetstream import call_with_retry, ensure_replica_count

log = logging.getLogger(__name__)

type QueueName = Literal["background", "batch"]  # Also the name of the queue's durable consumer.
type JobHandler = Callable[[Job], Awaitable[None]]

ACK_WAIT_S = 6
_ACK_CONFIRMATION_TIMEOUT_S = ACK_WAIT_S / 3
_IN_PROGRESS_INTERVAL_S = 1.5
_FETCH_TIMEOUT_S = 5
_RESUBSCRIBE_DELAY_S = 0.2
_REQUEUE_DELAY_S = 10


class _RequeueError(Exception):
    """Aborts the running job, which is redelivered after _REQUEUE_DELAY_S."""


class JobQueue:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._is_stream_verified = False
        self._job_slots: dict[QueueName, asyncio.Semaphore] = {}

    async def enqueue_job(self, job: Job) -> None:
        async def publish_job() -> None:
            await self._ensure_stream()
            subject = subjects.make_job_subject("background" if isinstance(job, BackgroundJob) else "batch")
            await self._connection.jetstream.publish(
                subject, msgspec.msgpack.encode(job), headers={"Nats-Msg-Id": job.deduplication_id}
            )

        await call_with_retry(publish_job, on_error=self._invalidate_stream)

    async def consume_jobs(self, queue_name: QueueName, run_job: JobHandler, max_concurrency: int) -> None:
        """Pass the jobs of `queue_name` to `run_job` until cancelled. A job that raises is redelivered."""
        job_slots = self._job_slots.setdefault(queue_name, asyncio.Semaphore(max_concurrency))
        subscription = None
        while True:
            await job_slots.acquire()
            try:
                if subscription is None:
                    subscription = await self._subscribe_to_queue(queue_name)
                (message,) = await subscription.fetch(1, timeout=_FETCH_TIMEOUT_S)
            except BROKER_ERRORS as error:
                job_slots.release()
                if subscription and not await self._is_queue_idle(queue_name, subscription, error):
                    with contextlib.suppress(*BROKER_ERRORS):
                        await subscription.unsubscribe()
                    subscription = None
                    self._invalidate_stream()
                await asyncio.sleep(0 if subscription else _RESUBSCRIBE_DELAY_S)
            else:
                task = self._connection.start_task(self._process_message(message, run_job))
                task.add_done_callback(lambda _: job_slots.release())

    def requeue_if_full(self, queue_name: QueueName) -> None:
        """Abort and requeue the calling job if this worker has no free slot for `queue_name`.

        A job whose engine is down calls this, so that it does not block the jobs of other models.
        """
        if self._job_slots[queue_name].locked():
            raise _RequeueError

    async def _process_message(self, message: Msg, run_job: JobHandler) -> None:
        async def extend_ack_deadline() -> None:
            while True:
                await asyncio.sleep(_IN_PROGRESS_INTERVAL_S)
                with contextlib.suppress(*BROKER_ERRORS):
                    await message.in_progress()

        deadline_task = asyncio.create_task(extend_ack_deadline())
        try:
            await run_job(msgspec.msgpack.decode(message.data, type=Job))
            # An unconfirmed acknowledgement can leave a finished job in the queue.
            await call_with_retry(
                lambda: self._connection.nats.request(message.reply, b"+ACK", _ACK_CONFIRMATION_TIMEOUT_S)
            )
        except _RequeueError:
            with contextlib.suppress(*BROKER_ERRORS):
                await message.nak(_REQUEUE_DELAY_S)
        except Exception:
            log.exception("a job from %s failed, and will be redelivered", message.subject)
        finally:
            deadline_task.cancel()

    async def _ensure_stream(self) -> None:
        if self._is_stream_verified:
            return
        jetstream = self._connection.jetstream
        try:
            stream_info = await jetstream.stream_info(subjects.JOBS_STREAM)
            await ensure_replica_count(self._connection, stream_info.config)
        except NotFoundError:
            await jetstream.add_stream(
                name=subjects.JOBS_STREAM,
                subjects=[subjects.make_job_subject("*")],
                retention=api.RetentionPolicy.WORK_QUEUE,
                num_replicas=self._connection.replicas,
            )
        self._is_stream_verified = True

    def _invalidate_stream(self) -> None:
        self._is_stream_verified = False

    async def _subscribe_to_queue(self, queue_name: QueueName) -> JetStreamContext.PullSubscription:
        await self._ensure_stream()
        return await self._connection.jetstream.pull_subscribe(
            subject=subjects.make_job_subject(queue_name),
            durable=queue_name,
            stream=subjects.JOBS_STREAM,
            config=api.ConsumerConfig(ack_wait=ACK_WAIT_S, max_ack_pending=-1),
        )

    async def _is_queue_idle(
        self, queue_name: QueueName, subscription: JetStreamContext.PullSubscription, fetch_error: Exception
    ) -> bool:
        """Return whether `fetch_error` only means that no job is waiting. If so, also delete acknowledged jobs.

        A fetch also times out if the broker has lost its data, so check that the consumer still exists.
        """
        if not isinstance(fetch_error, TimeoutError):
            return False
        try:
            consumer_info = await subscription.consumer_info()
            if consumer_info.delivered and not consumer_info.num_ack_pending:
                await self._delete_acknowledged_jobs(queue_name, consumer_info.delivered.stream_seq)
        except BROKER_ERRORS:
            return False
        return True

    async def _delete_acknowledged_jobs(self, queue_name: QueueName, last_sequence: int) -> None:
        """Delete the jobs up to `last_sequence`. A broker crash can restore them, but they are never redelivered."""
        jetstream = self._connection.jetstream
        subject = subjects.make_job_subject(queue_name)
        sequence = 0
        with contextlib.suppress(NotFoundError):
            while sequence < last_sequence:
                message = await jetstream.get_msg(subjects.JOBS_STREAM, seq=sequence + 1, subject=subject, next=True)
                if not message.seq or message.seq > last_sequence:
                    return
                sequence = message.seq
                await jetstream.delete_msg(subjects.JOBS_STREAM, sequence)
