"""Request bodies and encoders for files, batches and batch results, in OpenAI's and Anthropic's formats."""

from datetime import UTC, datetime
from http import HTTPStatus
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Raw

from tokenbus.apis.responses.body import Metadata
from tokenbus.apis.responses.encoder import encode_usage
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.stored.batches import (
    MAX_RETENTION_S,
    Batch,
    BatchCounts,
    BatchLine,
    BatchStatus,
    LineResult,
    ResultType,
    StoredFile,
)

# Each of these has a timestamp field, such as `failed_at`. The initial status has `created_at` instead.
_TIMESTAMPED_STATUSES = get_args(BatchStatus.__value__)[1:]
_BATCH_ID_SUFFIX_LENGTH = 16
_UNFINISHED_LINE_ERRORS = {
    "canceled": {"code": "batch_cancelled", "message": "The batch was cancelled before this request finished."},
    "expired": {"code": "batch_expired", "message": "The completion window ended before this request finished."},
}


class ExpiresAfter(msgspec.Struct):
    seconds: Annotated[int, Meta(ge=1, le=MAX_RETENTION_S)]
    anchor: Literal["created_at"] = "created_at"


class BatchBody(msgspec.Struct):
    input_file_id: str
    endpoint: Literal["/v1/responses", "/v1/chat/completions", "/v1/completions", "/v1/embeddings"]
    completion_window: Annotated[str, Meta(pattern=r"^([1-9]\d{0,3}[sm]|[1-9]\d?h|[1-7]d)$")] = "24h"
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None


class MessageRequest(msgspec.Struct):
    custom_id: str
    params: Raw


class MessageBatchBody(msgspec.Struct):
    requests: Annotated[list[MessageRequest], Meta(min_length=1)]


def encode_openai_file(file: StoredFile) -> JsonObject:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": file.created,
        "expires_at": file.expires_at,
        "filename": file.name,
        "purpose": file.purpose,
        "status": "processed",
    }


def encode_anthropic_file(file: StoredFile) -> JsonObject:
    return {
        "id": file.id,
        "type": "file",
        "size_bytes": file.size,
        "created_at": _convert_timestamp(file.created),
        "expires_at": _convert_timestamp(file.expires_at),
        "filename": file.name,
        "mime_type": file.media_type,
        "downloadable": True,
    }


def encode_openai_batch(batch: Batch, counts: BatchCounts) -> JsonObject:
    completed_count = counts.result_counts.get("succeeded", 0)
    has_ended = batch.has_ended
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "input_file_id": batch.input_file_id,
        "completion_window": batch.completion_window,
        "status": batch.status,
        "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
        "output_file_id": batch.output_file.id if has_ended and batch.output_file else None,
        "error_file_id": batch.error_file.id if has_ended and batch.error_file else None,
        "created_at": batch.created,
        "expires_at": batch.expires,
        **{f"{status}_at": batch.status_timestamps.get(status) for status in _TIMESTAMPED_STATUSES},
        "request_counts": {
            "total": batch.line_count,
            "completed": completed_count,
            "failed": sum(counts.result_counts.values()) - completed_count,
        },
        "usage": encode_usage(counts.usage),
        "metadata": batch.metadata,
    }


def encode_anthropic_batch(batch: Batch, counts: BatchCounts) -> JsonObject:
    has_ended = batch.has_ended
    if has_ended:
        processing_status = "ended"
    elif batch.status == "cancelling":
        processing_status = "canceling"
    else:
        processing_status = "in_progress"
    result_counts = {
        result_type: counts.result_counts.get(result_type, 0) for result_type in get_args(ResultType.__value__)
    }
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": processing_status,
        "request_counts": {"processing": batch.line_count - sum(result_counts.values()), **result_counts},
        "created_at": _convert_timestamp(batch.created),
        "expires_at": _convert_timestamp(batch.expires),
        "cancel_initiated_at": _convert_timestamp(batch.status_timestamps.get("cancelling")),
        "ended_at": _convert_timestamp(batch.status_timestamps[batch.status] if has_ended else None),
        "archived_at": None,
        "results_url": f"/v1/messages/batches/{batch.id}/results" if has_ended else None,
    }


def get_result_type(result: LineResult) -> ResultType:
    return "succeeded" if result.status == HTTPStatus.OK else "errored"


def encode_result_line(batch: Batch, line: BatchLine, result: LineResult | None, result_type: ResultType) -> bytes:
    """Encode the output file's line for `line`. `result` is None if the line was cancelled or expired."""
    entry: JsonObject
    if batch.is_anthropic:
        body_field = {"message" if result_type == "succeeded" else "error": Raw(result.body)} if result else {}
        entry = {"custom_id": line.custom_id, "result": {"type": result_type, **body_field}}
    else:
        # These ids sort in the order of the input, which `tokenbus batch` relies on.
        request_id = f"batch_req_{batch.id[-_BATCH_ID_SUFFIX_LENGTH:]}{line.number:08x}"
        response = None
        if result:
            response = {"status_code": result.status, "request_id": request_id, "body": Raw(result.body)}
        entry = {
            "id": request_id,
            "custom_id": line.custom_id,
            "response": response,
            "error": None if result else _UNFINISHED_LINE_ERRORS[result_type],
        }
    return msgspec.json.encode(entry) + b"\n"


def _convert_timestamp(seconds: int | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
