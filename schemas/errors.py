"""Errors that reach a client. `apis/errors.py` encodes them in each vendor's format."""

from typing import Literal

import msgspec

from tokenbus.schemas.error_codes import BatchErrorCode, ErrorCode

MAX_QUOTED_LENGTH = 200

type NotFoundCode = Literal[
    "batch_not_found", "conversation_not_found", "file_not_found", "item_not_found", "response_not_found"
]


class ErrorInfo(msgspec.Struct, frozen=True):
    status: int
    code: ErrorCode | BatchErrorCode
    message: str
    param: str | None = None
    retry_after_s: int = 1

    @property
    def is_retryable(self) -> bool:
        return self.status in (429, 502, 503)

    @property
    def is_outage(self) -> bool:
        """Whether a component is down or overloaded for a reason that cannot be this request."""
        return self.status in (429, 503, 507) and self.code != WORKER_LOST.code


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: ErrorCode | BatchErrorCode,
        message: str,
        param: str | None = None,
        retry_after_s: int = 1,
    ) -> None:
        super().__init__(message)
        self.info = ErrorInfo(status=status, code=code, message=message, param=param, retry_after_s=retry_after_s)

    @classmethod
    def from_info(cls, info: ErrorInfo) -> ApiError:
        return cls(**msgspec.structs.asdict(info))


INTERNAL_ERROR = ErrorInfo(500, "internal_error", "tokenbus failed on this request. Its log has the cause.")
WORKER_LOST = ErrorInfo(503, "worker_lost", "A worker was lost while it handled the request.")
# Not an outage, because the request may be the cause. A request that finds no engine gets a 503.
ENGINE_LOST = ErrorInfo(502, "engine_error", "The engine crashed or hung while it ran the request.")
CLIENT_DISCONNECTED = ErrorInfo(499, "client_left", "The client closed the connection.")


def make_bad_request_error(
    message: str, param: str | None = None, code: ErrorCode | BatchErrorCode = "invalid_request"
) -> ApiError:
    return ApiError(400, code, message, param=param)


def make_unavailable_error(message: str) -> ApiError:
    return ApiError(503, "service_unavailable", message)


def make_not_found_error(code: NotFoundCode, resource_id: str) -> ApiError:
    return ApiError(404, code, f"The {code.removesuffix('_not_found')} {quote_text(resource_id)} was not found.")


def make_context_length_error(prompt_length: int, context_length: int, has_output: bool = True) -> ApiError:
    """Claude Code compacts when it sees the message's first words, and Codex when it sees the code."""
    max_prompt_length = context_length - 1 if has_output else context_length
    suffix = ", output included" if has_output else ""
    message = (
        f"prompt is too long: {prompt_length} tokens > {max_prompt_length} maximum."
        f" This model's maximum context length is {context_length} tokens{suffix}."
    )
    return make_bad_request_error(message, code="context_length_exceeded")


def quote_text(text: str) -> str:
    """Quote a client's `text` for an error message, truncated to MAX_QUOTED_LENGTH characters."""
    return repr(text if len(text) <= MAX_QUOTED_LENGTH else text[:MAX_QUOTED_LENGTH] + "…")
