"""A process's interface to the bus: its connection, membership, transport and telemetry."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from tokenbus.bus.connection import Connection
from tokenbus.bus.membership import Membership
from tokenbus.bus.signal import Signal
from tokenbus.bus.telemetry import Telemetry
from tokenbus.bus.transport import Transport
from tokenbus.schemas.bus_messages import Attempt, AttemptFailed, BusMessage
from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.membership import ProcessRole
from tokenbus.schemas.settings import Settings

# Long enough for a request that was already routed here to arrive, and for the last output to be sent.
_DRAIN_POLL_INTERVAL_S = 0.05


class Node:
    def __init__(
        self, role: ProcessRole, settings: Settings, settings_changed: Signal[[Settings]] | None = None
    ) -> None:
        self.settings_changed = settings_changed or Signal[[Settings]]()  # Emitted after a configuration reload.
        self.connection = Connection(role, settings)
        self.joined = Signal[[], Coroutine[Any, Any, None]]()  # Listeners run as tasks until the connection closes.
        self.membership = Membership(self.connection)
        self._transport = Transport(self.connection)
        self.telemetry = Telemetry(self.connection, settings)
        self.run_until = self.connection.run_until
        self.name = self.connection.name
        self.send_message = self._transport.send_message

    @contextlib.asynccontextmanager
    async def join_cluster(self, url: str, handle_message: Callable[[BusMessage], None]) -> AsyncIterator[None]:
        """Connect to `url` and send heartbeats until the context exits. Pass incoming messages to `handle_message`."""
        await self.connection.open(url)
        try:
            await self._transport.open(handle_message)
            await self.telemetry.open()
            await self.membership.open()
            for coroutine in self.joined.emit():
                self.connection.start_task(coroutine)
            yield
        finally:
            await self.membership.leave()
            await self.connection.close()

    async def drain(self, timeout_s: float, is_idle: Callable[[], bool]) -> None:
        """Stop accepting work, and wait up to `timeout_s` for `is_idle`. Coordinators retry unfinished attempts."""
        self.membership.start_draining()
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            was_idle = is_idle()
            await asyncio.sleep(_DRAIN_POLL_INTERVAL_S)
            if was_idle and is_idle() and self._transport.is_flushed:
                break

    def send_error(self, attempt: Attempt, error_info: ErrorInfo) -> None:
        self.send_message(attempt.coordinator, AttemptFailed(attempt.attempt_id, error_info))
