"""Converts an engine's failures to API errors."""

import grpc

from tokenbus.schemas.error_codes import ErrorCode
from tokenbus.schemas.errors import ApiError, make_bad_request_error, make_unavailable_error

_CONTEXT_LENGTH_PHRASES = ("maximum model length", "maximum context length")  # From vLLM's and SGLang's messages.
AUTHENTICATION_CODES = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
# Completes the sentence "The engine ...".
AUTHENTICATION_PHRASE = "requires an API key, which tokenbus does not send. Start it without --api-key"
UNREACHABLE_ERROR = make_unavailable_error("The engine is unreachable.").info


def convert_rpc_error(error: grpc.aio.AioRpcError) -> ApiError:
    details = error.details() or ""
    if error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNIMPLEMENTED):
        return make_rejection_error(details)
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        return ApiError.from_info(UNREACHABLE_ERROR)
    if error.code() in AUTHENTICATION_CODES:
        return make_unavailable_error(f"The engine {AUTHENTICATION_PHRASE}.")
    # Generate and Embed calls have no deadline, so DEADLINE_EXCEEDED is the timeout of the engine's own queue.
    if error.code() in (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.DEADLINE_EXCEEDED):
        return make_overloaded_error(details)
    return make_engine_error(f"{error.code().name}: {details}")


def make_rejection_error(details: str) -> ApiError:
    # Preprocess cannot detect every context overflow, because only the engine knows an image's token count.
    is_too_long = any(phrase in details for phrase in _CONTEXT_LENGTH_PHRASES)
    code: ErrorCode = "context_length_exceeded" if is_too_long else "engine_refused"
    return make_bad_request_error(f"The engine rejected the request: {details}", code=code)


def make_overloaded_error(details: str) -> ApiError:
    return ApiError(429, "overloaded", f"The engine is overloaded: {details}")


def make_no_completion_error() -> ApiError:
    return ApiError(500, "no_completion", "The engine ended its stream without a completion.")


def make_no_logprobs_error() -> ApiError:
    return ApiError(500, "no_logprobs", "The engine did not send the requested logprobs.")


def make_engine_error(details: str) -> ApiError:
    return ApiError(502, "engine_error", f"The engine failed: {details}")
