"""Encodes errors in OpenAI's and Anthropic's formats."""

from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.json_types import JsonObject

_OPENAI_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = _OPENAI_ERROR_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


def encode_openai_error(error_info: ErrorInfo) -> JsonObject:
    """Return the value of the body's `error` field."""
    default_type = "server_error" if error_info.status >= 500 else "invalid_request_error"
    error_type = _OPENAI_ERROR_TYPES.get(error_info.status, default_type)
    return {"message": error_info.message, "type": error_type, "param": error_info.param, "code": error_info.code}


def encode_anthropic_error(error_info: ErrorInfo) -> JsonObject:
    """Return the complete response body."""
    default_type = "api_error" if error_info.status >= 500 else "invalid_request_error"
    error_type = _ANTHROPIC_ERROR_TYPES.get(error_info.status, default_type)
    error = {"type": error_type, "message": error_info.message, "details": {"error_code": error_info.code}}
    return {"type": "error", "error": error}
