"""Decodes and validates JSON request bodies, and defines the annotations of unsupported and ignored fields."""

import codecs
import re
from functools import cache
from typing import Annotated, Any, get_type_hints

import msgspec
from msgspec import Meta

from tokenbus.apis.json_size import MAX_DEPTH, check_json_size, make_depth_error
from tokenbus.schemas.error_codes import ErrorCode
from tokenbus.schemas.errors import ApiError, make_bad_request_error, quote_text

MAX_LIST_LENGTH = Meta(max_length=100_000)  # For lists of messages, parts and the like.

# A field without one of these annotations is supported.
type Unsupported = Annotated[Any, Meta(description="Not supported. A request that sets it gets a 400.")]
type UnsupportedUnlessTrue = Annotated[
    Any, Meta(description="Always true. A request that sets it to false gets a 400.")
]
IGNORED_META = Meta(description="Accepted, with no effect on the output.")
type Ignored = Annotated[Any, IGNORED_META]

_MAX_CAUSE_LENGTH = 300
# These match the text of a `msgspec.ValidationError`.
_ERROR_PATH_PATTERN = re.compile(r" - at (?:`key` in )?`\$\.?(.*)`$")
_MISSING_FIELD_PATTERN = re.compile(r"missing required field `(\w+)`")


class BodyDecoder[BodyT: msgspec.Struct]:
    """Decodes JSON into `body_type`, and raises a 400 if it is invalid or sets an unsupported field.

    A body with too many values gets a 413 before it is decoded. If `body_type` keeps everything inside more than
    `decoded_depth` containers as `msgspec.Raw`, those values do not count.

    `unsupported_field_codes` maps a field name to the error code that replaces `unsupported_parameter`.
    """

    def __init__(
        self,
        body_type: type[BodyT],
        unsupported_field_codes: dict[str, ErrorCode] | None = None,
        *,
        decoded_depth: int | None = None,
    ) -> None:
        self._decoded_depth = decoded_depth
        self._decoder = msgspec.json.Decoder(body_type)
        self._unsupported_field_codes = unsupported_field_codes

    def decode(self, raw_body: bytes) -> BodyT:
        check_json_size(raw_body, self._decoded_depth)
        try:
            body = self._decoder.decode(raw_body.removeprefix(codecs.BOM_UTF8))
        except msgspec.ValidationError as error:
            raise _convert_validation_error(error) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise make_bad_request_error(f"The body is not valid JSON in UTF-8: {error}", code="invalid_json") from None
        except RecursionError:
            raise make_depth_error(None) from None
        reject_unsupported_fields(body, "", self._unsupported_field_codes)
        return body


def reject_unsupported_fields(
    fields: msgspec.Struct, path_prefix: str, error_codes: dict[str, ErrorCode] | None = None
) -> None:
    """Raise a 400 if an unsupported field of `fields` is set. The error names it as `path_prefix` plus its name."""
    for name, accepted_value in _get_unsupported_fields(type(fields)):
        value = getattr(fields, name)
        if value is not None and value is not accepted_value and value not in ("", [], {}):
            raise make_unsupported_error(
                path_prefix + name, code=(error_codes or {}).get(name, "unsupported_parameter")
            )


@cache
def _get_unsupported_fields(struct_type: type) -> list[tuple[str, bool]]:
    """Return the name of each unsupported field of `struct_type`, with the one boolean value that it accepts."""
    hints = get_type_hints(struct_type, include_extras=True)
    return [
        (name, hint is UnsupportedUnlessTrue)
        for name, hint in hints.items()
        if hint in (Unsupported, UnsupportedUnlessTrue)
    ]


def make_unsupported_error(param: str, value: str | None = None, code: ErrorCode = "unsupported_parameter") -> ApiError:
    subject = f"`{param}`" if value is None else f"The value {quote_text(value)} of `{param}`"
    return make_bad_request_error(f"{subject} is not supported.", param, code)


def require_field[T](value: T | None, param: str) -> T:
    if value is None:
        raise make_bad_request_error(f"`{param}` is required.", param, "missing_required_parameter")
    return value


def check_depth(value: object, param: str | None) -> None:
    """Raise a 400 if the JSON `value` is nested deeper than `MAX_DEPTH`, which protects recursive code."""
    nodes = [value]
    for _ in range(MAX_DEPTH):
        nodes = [
            child
            for node in nodes
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
        ]
        if not nodes:
            return
    raise make_depth_error(param)


def _convert_validation_error(error: msgspec.ValidationError) -> ApiError:
    """Convert `error` to a 400 whose `param` is the path of the invalid or missing field."""
    message = str(error)
    path_match = _ERROR_PATH_PATTERN.search(message)
    missing_field_match = _MISSING_FIELD_PATTERN.search(message)
    param = ".".join(match[1] for match in (path_match, missing_field_match) if match and match[1]) or None
    cause = message[: path_match.start()] if path_match else message
    code: ErrorCode = "missing_required_parameter" if missing_field_match else "invalid_value"
    subject = f"`{param}`" if param else "body"
    return make_bad_request_error(f"Invalid {subject}: {cause[:_MAX_CAUSE_LENGTH]}", param, code)
