"""Counts the values of a JSON document without decoding it, and rejects a document that has too many.

A decoded `[]` takes 20 times its 3 bytes, so a limit on bytes bounds neither memory nor CPU time.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tokenbus.schemas.errors import ApiError, make_bad_request_error

MAX_DEPTH = 100
MAX_VALUES = 2_000_000  # Object keys count as values.
MAX_CONTAINERS = 400_000  # Arrays and objects.

_MAX_UNCHECKED_BYTES = 2 * MAX_CONTAINERS  # Valid JSON of this length cannot exceed a limit.
# Approximate sizes of the Python objects.
_VALUE_BYTES = 48
_CONTAINER_BYTES = 128
_CHUNK_BYTES = 256 * 1024  # Bounds the temporary arrays, and the time for which a thread holds the GIL.
_QUOTE = ord('"')
_FOUR_BYTE_LEADS = bytes(range(0xF0, 0xF5))  # In UTF-8.
_SKIPPED_BYTES = bytes(set(range(256)) - set(b'"[]{},:' + _FOUR_BYTE_LEADS))
# A translation table to int8: 1 for an opening bracket, -1 for a closing one, and otherwise 0.
_DEPTH_CHANGES = bytes(1 if byte in b"[{" else 0xFF if byte in b"]}" else 0 for byte in range(256))


class JsonSize(NamedTuple):
    value_count: int  # An upper bound: an empty container counts twice.
    container_count: int
    has_wide_characters: bool  # One character above U+FFFF makes Python store its whole string as UCS-4.

    @property
    def object_bytes(self) -> int:
        """The approximate memory of the decoded values, without the characters of strings."""
        return self.value_count * _VALUE_BYTES + self.container_count * _CONTAINER_BYTES


def measure_json(document: bytes, decoded_depth: int | None = None, subject: str = "The body") -> JsonSize:
    """Return the size of `document`, or raise an error that names `subject` as soon as it exceeds a limit.

    Values inside more than `decoded_depth` containers do not count. Syntax errors are left to the decoder.
    """
    chunks = (document[start : start + _CHUNK_BYTES] for start in range(0, len(document), _CHUNK_BYTES))
    return _measure_chunks(chunks, decoded_depth, subject)


def _measure_chunks(chunks: Iterable[bytes], decoded_depth: int | None, subject: str) -> JsonSize:
    import numpy as np  # At the top level, it would add 0.1 s to the start of every process.

    value_count = 1
    container_count = 0
    has_wide_characters = False
    depth = 0
    is_in_string = False
    open_escape = b""
    for next_bytes in chunks:
        chunk = open_escape + next_bytes
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
            has_wide_characters = has_wide_characters or b"\\ud" in chunk or b"\\uD" in chunk
        open_escape = b"\\" if chunk.endswith(b"\\") else b""
        symbol_bytes = chunk.translate(None, _SKIPPED_BYTES)
        if not symbol_bytes:
            continue
        symbols = np.frombuffer(symbol_bytes, np.uint8)
        has_wide_characters = has_wide_characters or bool(symbols.max() >= _FOUR_BYTE_LEADS[0])
        is_quote = symbols == _QUOTE
        is_quoted = np.logical_xor.accumulate(is_quote) ^ is_in_string
        is_in_string = bool(is_quoted[-1])
        depth_changes = np.frombuffer(symbol_bytes.translate(_DEPTH_CHANGES), np.int8)[~(is_quoted | is_quote)]
        counted_changes = depth_changes
        if decoded_depth is not None:
            counted_changes = depth_changes[depth_changes.cumsum() <= decoded_depth - depth]
        depth += int(depth_changes.sum())
        # Each value follows a comma, a colon or an opening bracket.
        value_count += int(np.count_nonzero(counted_changes >= 0))
        container_count += int(np.count_nonzero(counted_changes > 0))
        if value_count > MAX_VALUES or container_count > MAX_CONTAINERS:
            raise make_depth_error(None) if depth > MAX_DEPTH else _make_value_count_error(subject, value_count)
    return JsonSize(value_count, container_count, has_wide_characters)


def check_json_size(document: bytes, decoded_depth: int | None = None, subject: str = "The body") -> None:
    """Raise the errors of `measure_json`, without scanning a `document` that is too short to exceed a limit."""
    if len(document) > _MAX_UNCHECKED_BYTES:
        measure_json(document, decoded_depth, subject)


def check_embedded_json_size(documents: list[str], subject: str) -> None:
    """Apply the limits to `documents` together. They were strings in a body, whose own check skipped them."""
    if sum(map(len, documents)) > _MAX_UNCHECKED_BYTES:
        text = "".join(documents)
        # Quotes are dropped, because an unclosed string in one document would hide the values of the next.
        chunks = (text[start : start + _CHUNK_BYTES] for start in range(0, len(text), _CHUNK_BYTES))
        _measure_chunks((chunk.encode().translate(None, b'"') for chunk in chunks), None, subject)


def make_depth_error(param: str | None) -> ApiError:
    return make_bad_request_error(f"The JSON is nested more than {MAX_DEPTH} levels deep.", param, "nested_too_deeply")


def _make_value_count_error(subject: str, value_count: int) -> ApiError:
    limit = f"{MAX_VALUES:,} JSON keys and values"
    if value_count <= MAX_VALUES:
        limit = f"{MAX_CONTAINERS:,} JSON arrays and objects"
    return ApiError(413, "request_too_large", f"{subject} has more than {limit}.")
