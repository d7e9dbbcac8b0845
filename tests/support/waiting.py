"""Polling with a timeout."""

import time
from collections.abc import Callable

DEFAULT_TIMEOUT_S = 30.0  # Long, because it only ends a test that hangs. It is not a latency requirement.
POLL_INTERVAL_S = 0.02


def wait_until[T](condition: Callable[[], T | None], description: str, timeout_s: float = DEFAULT_TIMEOUT_S) -> T:
    """Poll `condition` until it returns a truthy value, and return that. `description` names it in the failure."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s:g} s for {description}"
        time.sleep(POLL_INTERVAL_S)
    return result
