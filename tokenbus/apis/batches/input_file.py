"""Validates a batch's input file, and sorts its lines so that those with a common prompt prefix are adjacent."""

import codecs
import contextlib
import json
from array import array
from collections.abc import Iterator
from typing import IO, NamedTuple
from zlib import crc32

import msgspec

from tokenbus.apis.batches.line_decoder import RequestLine, decode_line_body, parse_request_line
from tokenbus.schemas.errors import ApiError, quote_text
from tokenbus.schemas.request import InferenceRequest, RawPrompt, ResponsesCall
from tokenbus.schemas.stored.batches import BatchLine, LineError

MAX_ERRORS = 100
_MIB = 2**20
MAX_LINE_BYTES = 64 * _MIB
MAX_CUSTOM_ID_LENGTH = 512
_FORMAT_DETECTION_BYTES = 1024
_MAX_LINE_NUMBER_FACTOR = 10  # Bounds the blank lines, of which a small compressed file can have millions.
# A prefix key has one checksum per block of the prompt. Blocks grow with their offset, which keeps the key short.
_MIN_BLOCK_BYTES = 64
_BLOCK_SIZE_DIVISOR = 4  # A block's size is its offset divided by this, but at least `_MIN_BLOCK_BYTES`.


class LineLocation(NamedTuple):
    """The position of a line in the input file. Locations sort by prompt prefix."""

    prefix_key: bytes
    line_number: int
    offset: int
    size: int


class ValidationResult(NamedTuple):
    locations: list[LineLocation]
    errors: list[LineError]
    model: str | None = None  # None unless all lines name the same model.


def enumerate_lines(file: IO[bytes]) -> Iterator[tuple[int, int, bytes]]:
    """Yield the line number, byte offset and content of each line of `file`.

    A byte-order mark is removed from every line, because concatenated files can have several.
    """
    offset = 0
    for line_number, raw_line in enumerate(file, 1):
        line_bytes = raw_line.removeprefix(codecs.BOM_UTF8)
        yield line_number, offset + len(raw_line) - len(line_bytes), line_bytes.rstrip()
        offset += len(raw_line)


def validate_input_file(file: IO[bytes], endpoint: str, max_lines: int) -> ValidationResult:
    """Return the sorted locations of the valid lines of `file`, and up to `MAX_ERRORS` errors.

    `file` is UTF-8, as convert_to_plain_text() writes it.
    """
    file.seek(0)
    if format_error := _detect_format_error(file.read(_FORMAT_DETECTION_BYTES)):
        return ValidationResult([], [LineError("invalid_file_format", format_error, 1)])
    locations: list[LineLocation] = []
    errors: list[LineError] = []
    line_number_by_custom_id: dict[str, int] = {}
    models = set()
    file.seek(0)
    for line_number, offset, line_bytes in enumerate_lines(file):
        is_past_last_line = line_number > _MAX_LINE_NUMBER_FACTOR * max_lines
        if not line_bytes and not is_past_last_line:
            continue
        if len(locations) == max_lines or is_past_last_line:
            error = LineError("too_many_lines", f"A batch may have {max_lines} lines at most.", line_number)
            return ValidationResult([], [error])
        line = _validate_line(line_bytes, endpoint, line_number_by_custom_id)
        if isinstance(line, LineError):
            line.line = line_number
            errors.append(line)
            if len(errors) == MAX_ERRORS:
                break
            continue
        line_number_by_custom_id[line.custom_id] = line_number
        prefix_key = b""
        # An invalid body fails only its own line, when that runs. The file remains valid.
        with contextlib.suppress(Exception):
            call = decode_line_body(endpoint, bytes(line.body), "")
            request = call.request if isinstance(call, ResponsesCall) else InferenceRequest(call.params, call.inputs[0])
            models.add(request.params.model)
            prefix_key = _compute_prefix_key(request)
        locations.append(
            LineLocation(prefix_key=prefix_key, line_number=line_number, offset=offset, size=len(line_bytes))
        )
    if not locations and not errors:
        errors.append(LineError("empty_file", "The file has no lines."))
    model = models.pop() if len(models) == 1 else None
    return ValidationResult(sorted(locations), errors, model or None)


def read_line(file: IO[bytes], location: LineLocation) -> BatchLine:
    file.seek(location.offset)
    line = parse_request_line(file.read(location.size))
    return BatchLine(location.line_number, line.custom_id, bytes(line.body))


def _detect_format_error(first_bytes: bytes) -> str | None:
    """Return an error message if a file that starts with `first_bytes` is not JSON Lines."""
    content = first_bytes.removeprefix(codecs.BOM_UTF8).lstrip()
    if content.startswith(b"["):
        return "The file is a JSON array. A batch needs JSON Lines: one request object on each line."
    if content.partition(b"\n")[0].strip() == b"{":
        return "The file is indented JSON. A batch needs JSON Lines: one request object on each line."
    return None


def _validate_line(
    line_bytes: bytes, endpoint: str, line_number_by_custom_id: dict[str, int]
) -> RequestLine[str] | LineError:
    if len(line_bytes) > MAX_LINE_BYTES:
        return LineError("line_too_large", f"The line is larger than {MAX_LINE_BYTES // _MIB} MiB.")
    try:
        line_bytes.decode()
        line = parse_request_line(line_bytes)
    except UnicodeDecodeError as error:
        return LineError(
            "invalid_encoding", f"The line is not UTF-8, at byte {error.start + 1}. Save the file as UTF-8."
        )
    except msgspec.ValidationError as error:
        return LineError("invalid_request", f"The line is no batch request: {error}")
    except ApiError as error:
        return LineError("line_too_large", error.info.message)
    except json.JSONDecodeError as error:
        return LineError(
            "invalid_json_line", f"The line is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
        )
    except (ValueError, RecursionError) as error:
        return LineError("invalid_json_line", f"The line is not valid JSON: {error}")
    if not 0 < len(line.custom_id) <= MAX_CUSTOM_ID_LENGTH:
        message = f"`custom_id` must have 1 to {MAX_CUSTOM_ID_LENGTH} characters."
        return LineError("invalid_request", message, param="custom_id")
    if line.custom_id in line_number_by_custom_id:
        first_line_number = line_number_by_custom_id[line.custom_id]
        message = f"The custom_id {quote_text(line.custom_id)} is a duplicate of the one on line {first_line_number}."
        return LineError("duplicate_custom_id", message, param="custom_id")
    if line.url not in (None, endpoint):
        message = f"The url {quote_text(line.url or '')} is not the batch's endpoint, {endpoint}."
        return LineError("mismatched_endpoint", message, param="url")
    if (line.method or "POST").upper() != "POST":
        message = f"`method` must be POST, not {quote_text(line.method or '')}."
        return LineError("invalid_method", message, param="method")
    return line


def _compute_prefix_key(request: InferenceRequest) -> bytes:
    """Return a short sort key for `request`. Prompts with a common prefix have keys with a common prefix."""
    request_input = request.input
    if isinstance(request_input, RawPrompt):
        texts = [str(request_input.prompt)]
    else:
        texts = [str(request_input.tools), request_input.instructions or "", request_input.previous_response_id or ""]
        texts += [str(getattr(item, "content", item)) for item in request_input.items]
    prompt = memoryview("".join([request.params.model, *texts]).encode())
    checksums = array("I")
    start = 0
    while start < len(prompt):
        end = start + max(_MIN_BLOCK_BYTES, start // _BLOCK_SIZE_DIVISOR)
        checksums.append(crc32(prompt[start:end]))
        start = end
    return checksums.tobytes()
