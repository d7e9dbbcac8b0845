"""Converts an exception raised while handling a request to the error that the client receives."""

import logging

from tokenbus.schemas.errors import INTERNAL_ERROR, ApiError, ErrorInfo

log = logging.getLogger(__name__)


def to_error_info(error: Exception, attempt_id: str) -> ErrorInfo:
    """Return the ErrorInfo of an ApiError. Log any other `error` and return INTERNAL_ERROR."""
    if isinstance(error, ApiError):
        return error.info
    log.error(
        "request failed with an unexpected exception",
        exc_info=error,
        extra={"request_id": attempt_id.partition(".")[0]},
    )
    return INTERNAL_ERROR
