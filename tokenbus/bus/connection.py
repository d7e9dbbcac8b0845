"""A process's NATS connection, and the tasks that run for its lifetime."""

import asyncio
import logging
import ssl
import time
from collections.abc import Callable, Coroutine
from secrets import token_hex
from typing import Any

import nats.aio.client
import nats.errors
from nats.aio.client import Client, RawCredentials

from tokenbus.bus.credentials import read_nats_creds
from tokenbus.bus.signal import Signal
from tokenbus.schemas.membership import ProcessRole
from tokenbus.schemas.settings import Settings

log = logging.getLogger(__name__)


# nats-py has no public option for its read buffer, and by default reads a large prompt 32 KiB at a time.
nats.aio.client.DEFAULT_BUFFER_SIZE = 2**19

JETSTREAM_TIMEOUT_S = 2
_RECONNECT_DELAY_S = 0.25
_PING_INTERVAL_S = 2
# Raised by a call to a broker that is unreachable, out of storage or slow.
BROKER_ERRORS = (nats.errors.Error, TimeoutError)


class Connection:
    """Reconnects indefinitely, and increments `epoch` whenever messages may have been lost."""

    def __init__(self, role: ProcessRole, settings: Settings) -> None:
        self._settings = settings
        self.replicas = settings.replicas
        self.role = role
        self.name = f"{role}-{token_hex(6)}"
        self.epoch = 0  # Incremented whenever this process may have lost messages, as on a reconnect.
        self.nats = Client()
        self.jetstream = self.nats.jetstream(timeout=JETSTREAM_TIMEOUT_S)
        self.epoch_changed = Signal[[]]()
        self._tasks: set[asyncio.Task[None]] = set()
        # Cancelled by close(), or completed with the first fatal error.
        self._termination: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._last_error_repr = ""

    async def open(self, url: str) -> None:
        """Connect to `url`, retrying until a broker listens. Raise ConnectionError if it rejects the credentials."""
        await self.run_until(self.start_task(self._connect(url)))

    async def _connect(self, url: str) -> None:
        credentials_path = self._settings.nats_creds
        await self.nats.connect(
            url.split(","),
            name=self.name,
            tls=self._create_tls_context() if "tls://" in url else None,
            user_credentials=RawCredentials(read_nats_creds(credentials_path)) if credentials_path else None,
            max_reconnect_attempts=-1,
            reconnect_time_wait=_RECONNECT_DELAY_S,  # type: ignore[arg-type]
            ping_interval=_PING_INTERVAL_S,
            error_cb=self._on_error,
            disconnected_cb=self._on_connectivity_change,
            reconnected_cb=self._on_connectivity_change,
            closed_cb=self._on_closed,
        )

    def _create_tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self._settings.tls_ca)
        if self._settings.tls_cert:
            context.load_cert_chain(self._settings.tls_cert, self._settings.tls_key)
        return context

    async def close(self) -> None:
        self._termination.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.nats.close()

    async def run_until[T](self, future: asyncio.Future[T]) -> T:
        """Return the result of `future`. Raise a fatal error that occurs first, so that the process is restarted."""
        await asyncio.wait([future, self._termination], return_when=asyncio.FIRST_COMPLETED)
        if self._termination.done():
            self._termination.result()
        return future.result()

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` as a task that close() cancels. An unhandled exception in it is fatal to the process."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def schedule_periodic(self, interval_s: float, callback: Callable[[], None]) -> None:
        """Call `callback` every `interval_s` seconds until the connection closes."""

        async def run_periodically() -> None:
            while True:
                # Align to wall-clock multiples of the interval, so that the wake-ups of all processes coincide.
                # Measure from the nearest multiple, so that a timer that fires early does not fire twice.
                offset_s = (time.time() + interval_s / 2) % interval_s - interval_s / 2
                await asyncio.sleep(interval_s - offset_s)
                callback()

        self.start_task(run_periodically())

    @property
    def chunk_size(self) -> int:
        """The maximum data bytes per message. `max_payload` also covers headers, and base64 in JetStream responses."""
        return self.nats.max_payload // 2

    async def publish(self, subject: str, payload: bytes) -> None:
        """Publish `payload`, or drop it while disconnected: the epoch change then makes coordinators retry."""
        if self.nats.is_connected:
            await self.nats.publish(subject, payload)

    def increment_epoch(self) -> None:
        """Report possible message loss, which makes coordinators retry the attempts that use this process."""
        self.epoch += 1
        self.epoch_changed.emit()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._set_fatal_error(error)

    def _set_fatal_error(self, error: BaseException) -> None:
        if not self._termination.done():
            self._termination.set_exception(error)

    async def _on_connectivity_change(self) -> None:
        self._last_error_repr = ""
        self.increment_epoch()

    async def _on_error(self, error: Exception) -> None:
        # During the handshake, nats-py raises a plain Error with the server's text, not AuthorizationError.
        if "Authorization Violation" in str(error):
            self._set_fatal_error(ConnectionError("the broker refuses the credentials in its URL or in --nats-creds"))
            return
        # Reconnection fails with the same error several times a second, so log only a change.
        if repr(error) != self._last_error_repr:
            log.warning("broker: %s", str(error) or type(error).__name__)
        if isinstance(error, nats.errors.SlowConsumerError):
            self.increment_epoch()
        self._last_error_repr = repr(error)

    async def _on_closed(self) -> None:
        self._set_fatal_error(ConnectionError("the broker closed the connection"))
