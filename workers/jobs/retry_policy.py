"""Decides whether a failed batch line is retried, isolated or reported as an error. No I/O."""

from dataclasses import dataclass

from tokenbus.schemas.errors import ErrorInfo

ISOLATION_THRESHOLD = 3  # After this many failures, a line runs with no other line on its worker or engine.
MAX_FAILURES = 2 * ISOLATION_THRESHOLD
WORKER_CRASHED = ErrorInfo(500, "worker_crashed", "This request ended a worker or failed in the engine on every try.")
_ENGINE_ERROR_STATUS = 502


@dataclass
class LineRetryState:
    failure_count: int = 0
    error_info: ErrorInfo = WORKER_CRASHED  # The line's result if it is not retried.

    @property
    def is_isolated(self) -> bool:
        return self.failure_count >= ISOLATION_THRESHOLD

    @property
    def isolated_failure_count(self) -> int:
        return max(0, self.failure_count - ISOLATION_THRESHOLD)

    @property
    def is_exhausted(self) -> bool:
        return self.failure_count >= MAX_FAILURES

    def record_error(self, error_info: ErrorInfo) -> bool:
        """Record a failed attempt, and return whether `error_info` is transient.

        An outage (see ErrorInfo.is_outage) does not count as a failure, because the line cannot be its cause.
        """
        if not (error_info.is_retryable or error_info.is_outage):
            self.error_info = error_info
            return False
        if not error_info.is_outage:
            self.failure_count += 1
        self.error_info = error_info if error_info.status == _ENGINE_ERROR_STATUS else WORKER_CRASHED
        return True


def should_isolate_shard(*, starts_without_progress: int, has_isolated_attempts: bool) -> bool:
    """Return whether all lines of a shard run isolated, because one of them may be crashing the jobs workers."""
    return starts_without_progress >= ISOLATION_THRESHOLD or has_isolated_attempts
