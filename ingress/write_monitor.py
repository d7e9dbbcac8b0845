"""Charges a connection's write buffer to the memory budget, and aborts the connection if its writes stall."""

import asyncio

from tokenbus.coordinator.memory_budget import MemoryBudget, Reservation

WRITE_TIMEOUT_S = 60
WRITE_TIMEOUT_UNDER_PRESSURE_S = 2  # Applies if the memory budget has rejected a request during the stall.


class WriteMonitor:
    def __init__(self, transport: asyncio.Transport, budget: MemoryBudget) -> None:
        self._transport = transport
        self._budget = budget
        self._reservation = Reservation(budget)
        self._previous_buffer_bytes = 0
        self._stalled_s = 0.0
        self._rejections_before_stall = budget.rejection_count

    def charge_buffer(self) -> None:
        """The charge never shrinks before `release_buffer`: the transport keeps all of a partly sent write."""
        self._reservation.set_size(max(self._reservation.size, self._transport.get_write_buffer_size()))

    def release_buffer(self) -> None:
        self._reservation.set_size(0)
        self._stalled_s = 0

    def advance_timer(self, elapsed_s: float) -> None:
        buffer_bytes = self._transport.get_write_buffer_size()
        previous_bytes = self._previous_buffer_bytes
        self._previous_buffer_bytes = buffer_bytes
        if buffer_bytes == 0 or buffer_bytes < previous_bytes:
            self._stalled_s = 0
            self._rejections_before_stall = self._budget.rejection_count
            return
        self._stalled_s += elapsed_s
        timeout_s = WRITE_TIMEOUT_S
        if self._reservation.size:
            self.charge_buffer()  # WebSocket pongs are written even while writing is paused.
            if self._budget.rejection_count > self._rejections_before_stall:
                timeout_s = WRITE_TIMEOUT_UNDER_PRESSURE_S
        if self._stalled_s >= timeout_s:
            self._transport.abort()  # `close` would wait for the buffer to be sent.
