"""Decodes the lines of a batch file, including the values that Python's json module and pandas write.

Those are NaN, Infinity, unpaired surrogates, and `40.0` for an integer. msgspec rejects them, so the json module reads
a line after msgspec has failed.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from tokenbus.apis.json_size import check_json_size
from tokenbus.apis.registry import API_ROUTES
from tokenbus.schemas.errors import MAX_QUOTED_LENGTH, ApiError, make_bad_request_error
from tokenbus.schemas.request import DecodedCall

_MAX_EXACT_INTEGER = 2**53
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


class RequestLine[IdT](msgspec.Struct):
    custom_id: IdT
    body: msgspec.Raw
    url: str | None = None
    method: str | None = None


_LenientLine = RequestLine[str | int | float]
_decode_request_line = msgspec.json.Decoder(_LenientLine).decode
_check_json_syntax = msgspec.json.Decoder(msgspec.Raw).decode


def encode_lenient_json(value: object) -> bytes:
    """Encode `value`, keeping its non-finite numbers and unpaired surrogates."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def parse_request_line(line_bytes: bytes) -> RequestLine[str]:
    """Raise msgspec.ValidationError for JSON that is no batch request, and ValueError or ApiError for invalid JSON."""
    try:
        line = _parse_standard_json(line_bytes)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        check_json_size(line_bytes, subject="The line")
        fields = json.loads(line_bytes.decode())
        if isinstance(fields, dict) and "body" in fields:
            fields["body"] = msgspec.Raw(encode_lenient_json(fields["body"]))
        line = msgspec.convert(fields, _LenientLine)
    custom_id = _convert_integral_float(line.custom_id) if isinstance(line.custom_id, float) else line.custom_id
    if cause := _describe_nonstandard_value(custom_id):
        raise msgspec.ValidationError(f"`custom_id` {cause}.")
    if isinstance(custom_id, float):
        raise msgspec.ValidationError(f"`custom_id` is {custom_id}. It must be a string or an integer.")
    return RequestLine(custom_id=str(custom_id), body=line.body, url=line.url, method=line.method)


def decode_line_body(endpoint: str, body: bytes, tenant: str) -> DecodedCall:
    """Decode `body` as a request to `endpoint`, or raise an ApiError that names the invalid value."""
    decode_request = API_ROUTES[endpoint].decode
    try:
        return decode_request(body, tenant)
    except ApiError as error:
        if error.info.code not in ("invalid_json", "invalid_value"):
            raise
        try:
            fields = json.loads(body, parse_float=lambda text: _convert_integral_float(float(text)))
            _reject_nonstandard_values(fields)
        except ValueError, RecursionError:
            raise error from None
    return decode_request(encode_lenient_json(fields), tenant)


def _parse_standard_json(line_bytes: bytes) -> _LenientLine:
    try:
        return _decode_request_line(line_bytes)
    except msgspec.ValidationError:
        # A syntax error takes precedence: a trailing comma after a bare body is not a missing field.
        _check_json_syntax(line_bytes)
        raise


def _convert_integral_float(number: float) -> int | float:
    return int(number) if number.is_integer() and abs(number) < _MAX_EXACT_INTEGER else number


def _describe_nonstandard_value(value: object) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f"is {json.dumps(value)}, which is not a JSON number"
    if isinstance(value, str) and (match := _SURROGATE_PATTERN.search(value)):
        return f"has the unpaired surrogate {match[0]!a}, which is half of a character, at index {match.start()}"
    return None


def _reject_nonstandard_values(fields: object) -> None:
    for path, value in _iterate_keys_and_scalars(fields, ""):
        if cause := _describe_nonstandard_value(value):
            param = path.removeprefix(".").encode(errors="backslashreplace").decode() or "body"
            raise make_bad_request_error(f"`{param}` {cause}.", param, "invalid_value")


def _iterate_keys_and_scalars(value: Any, path: str) -> Iterator[tuple[str, object]]:
    path = path[:MAX_QUOTED_LENGTH]
    if isinstance(value, dict):
        for key, child in value.items():
            yield path, key
            yield from _iterate_keys_and_scalars(child, f"{path}.{key}")
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from _iterate_keys_and_scalars(child, f"{path}[{index}]")
    else:
        yield path, value
