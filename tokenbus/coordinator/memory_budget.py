"""Accounts for the request bodies and unsent output that one process holds."""

from typing import Self

from tokenbus.schemas.errors import ApiError

SMALL_RESERVATION_BYTES = 256 * 1024
# Larger reservations may fill only this fraction of the budget, so that they cannot lock out small requests.
_LARGE_FRACTION = 0.8


class MemoryBudget:
    def __init__(self, per_stream_bytes: int, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self.max_reservation_bytes = int(total_bytes * _LARGE_FRACTION)
        self.rejection_count = 0
        self._per_stream_bytes = per_stream_bytes
        self._used_bytes = 0

    def reserve_bytes(self, size: int, held_bytes: int, large_limit_bytes: int) -> None:
        """Add `size` bytes for a request that already has `held_bytes`, or raise a 429 if they do not fit.

        Unless the request stays small, the budget's usage may not exceed `large_limit_bytes`.
        """
        limit = self.total_bytes if held_bytes + size <= SMALL_RESERVATION_BYTES else large_limit_bytes
        if self._used_bytes + size > limit:
            self.rejection_count += 1
            raise ApiError(
                429, "overloaded", "The server's memory budget is used by other requests. Try again shortly."
            )
        self._used_bytes += size

    def add_bytes(self, size: int) -> None:
        """Add `size` bytes that cannot be rejected, such as output that has already been generated."""
        self._used_bytes += size

    def release_bytes(self, size: int) -> None:
        self._used_bytes -= size

    def is_over_limit(self, unsent_bytes: int) -> bool:
        """Whether a stream with a backlog of `unsent_bytes` must be cancelled."""
        return unsent_bytes > self._per_stream_bytes or (unsent_bytes > 0 and self._used_bytes > self.total_bytes)


class Reservation:
    """The bytes that one request or buffer holds in `budget`. As a context manager, it releases them on exit."""

    def __init__(self, budget: MemoryBudget, large_limit_bytes: int | None = None) -> None:
        """`large_limit_bytes` lowers the budget's usage above which a large reservation is rejected."""
        self._large_limit_bytes = large_limit_bytes or budget.max_reservation_bytes
        self.size = 0
        self._budget = budget

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.set_size(0)

    def grow(self, size: int) -> None:
        """Reserve `size` more bytes. Raise a 429 if they do not fit now, or a 413 if they never can."""
        if self.size + size > self._budget.max_reservation_bytes:
            raise ApiError(
                413,
                "request_too_large",
                f"The request needs {(self.size + size) / 2**20:.4g} MiB of memory, and --memory-budget-mb allows"
                f" {self._budget.max_reservation_bytes / 2**20:.4g} MiB for one request.",
            )
        self._budget.reserve_bytes(size, self.size, self._large_limit_bytes)
        self.size += size

    def resize(self, size: int) -> None:
        """Hold exactly `size` bytes. Growth can fail as in `grow`."""
        if size > self.size:
            self.grow(size - self.size)
        else:
            self.set_size(size)

    def set_size(self, size: int) -> None:
        """Hold exactly `size` bytes, even if that exceeds the budget."""
        self._budget.add_bytes(size - self.size)
        self.size = size
