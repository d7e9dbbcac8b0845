"""JetStream functions that all stores use: retries across a broker restart, and the replica count."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from nats.js.api import StreamConfig
from nats.js.errors import APIError

from tokenbus.bus.connection import BROKER_ERRORS, Connection
from tokenbus.bus.signal import Signal
from tokenbus.schemas.errors import ApiError, make_unavailable_error

log = logging.getLogger(__name__)

RETRY_TIMEOUT_S = 15
_RETRY_DELAY_S = 0.2
_STORE_FAILED_ERROR_CODE = 10077  # JSStreamStoreFailedF
_STORAGE_FULL_ERROR_CODES = (
    10023,  # JSInsufficientResourcesErr
    10047,  # JSStorageResourcesExceededErr
    _STORE_FAILED_ERROR_CODE,
)

# Emitted with the error when one stream cannot write to its disk. The other streams may still work.
stream_failed = Signal[[ApiError]]()


def make_storage_full_error(error: Exception) -> ApiError | None:
    """Return a 507 if `error` means that the broker cannot store a message."""
    if isinstance(error, APIError) and error.err_code in _STORAGE_FULL_ERROR_CODES:
        message = f"The broker cannot store more: {error.description}. Delete stored data, or free space on its disk."
        return ApiError(507, "storage_full", message)
    return None


async def call_with_retry[T](operation: Callable[[], Awaitable[T]], on_error: Callable[[], None] = lambda: None) -> T:
    """Return the result of `operation`, which must be idempotent. After a broker error, call `on_error` and retry.

    Raise a 507 if the broker's storage is full, and a 503 if errors persist for RETRY_TIMEOUT_S after the first one.
    """
    deadline = None
    while True:
        try:
            return await operation()
        except BROKER_ERRORS as error:
            on_error()
            if storage_error := make_storage_full_error(error):
                log.error("JetStream storage is full: %s", error)
                if _is_disk_error(error):
                    stream_failed.emit(storage_error)
                raise storage_error from None
            if deadline is None:
                deadline = time.monotonic() + RETRY_TIMEOUT_S
            if time.monotonic() > deadline:
                log.error("JetStream call failed after %d seconds of retries: %r", RETRY_TIMEOUT_S, error)
                message = f"JetStream was unavailable for {RETRY_TIMEOUT_S} seconds. See the broker's log."
                raise make_unavailable_error(message) from None
        await asyncio.sleep(_RETRY_DELAY_S)


def _is_disk_error(error: Exception) -> bool:
    # The same code also reports a stream's own limits, as in "maximum bytes exceeded".
    return isinstance(error, APIError) and error.err_code == _STORE_FAILED_ERROR_CODE and "maximum" not in str(error)


async def ensure_replica_count(connection: Connection, config: StreamConfig) -> None:
    """Increase the replica count of the stream that `config` describes to --replicas, if it is lower."""
    if (config.num_replicas or 1) < connection.replicas:
        await connection.jetstream.update_stream(config.evolve(num_replicas=connection.replicas))
