"""Runs batches and background responses through OpenAI's SDK."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

import openai
from openai.types import Batch
from openai.types.responses import Response

from tests.support.api_variants import RESPONSES_PATH
from tests.support.stack import Stack
from tests.support.waiting import DEFAULT_TIMEOUT_S, wait_until

TERMINAL_STATUSES = ("completed", "failed", "expired", "cancelled")


def make_batch_file(bodies: Iterable[object], url: str = RESPONSES_PATH) -> bytes:
    """Return a JSONL input file with one line for each of `bodies`. A `custom_id` is the line index."""
    lines = ({"custom_id": str(index), "method": "POST", "url": url, "body": body} for index, body in enumerate(bodies))
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


def make_request_bodies(count: int, text: str = "Question") -> list[dict[str, Any]]:
    return [{"model": "scripted", "input": f"{text} {number}"} for number in range(count)]


def create_batch(
    client: openai.OpenAI, data: bytes, endpoint: str = RESPONSES_PATH, window: str = "24h", **fields: Any
) -> Batch:
    file = client.files.create(file=("requests.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window=window, **fields)


def poll_batch(client: openai.OpenAI, batch: Batch) -> Batch:
    """Return the current state of `batch`, or `batch` itself if the server is unavailable."""
    with contextlib.suppress(openai.APIConnectionError, openai.InternalServerError):
        return client.batches.retrieve(batch.id)
    return batch


def get_batch_results(client: openai.OpenAI, batch: Batch) -> list[dict[str, Any]]:
    """Return the entries of the output and error files in input order, asserting exactly one per line."""
    files = [
        client.files.content(file_id).content for file_id in (batch.output_file_id, batch.error_file_id) if file_id
    ]
    entries = sorted(map(json.loads, b"".join(files).splitlines()), key=lambda entry: int(entry["custom_id"]))
    assert [int(entry["custom_id"]) for entry in entries] == list(range(batch.request_counts.total))
    return entries


def get_result_text(entry: dict[str, Any]) -> str:
    return entry["response"]["body"]["output"][-1]["content"][0]["text"]


def count_queued_jobs(stack: Stack) -> int:
    return stack.jetstream.get_streams()["tokenbus_jobs"].state.messages


def wait_for_batch_end(client: openai.OpenAI, batch: Batch, timeout_s: float = 2 * DEFAULT_TIMEOUT_S) -> Batch:
    def get_if_ended() -> Batch | None:
        current = poll_batch(client, batch)
        return current if current.status in TERMINAL_STATUSES else None

    return wait_until(get_if_ended, "the batch to end", timeout_s)


def wait_for_response_end(client: openai.OpenAI, response: Response) -> Response:
    """Poll the background response `response` until it has a terminal status, and return it."""

    def get_if_ended() -> Response | None:
        current = client.responses.retrieve(response.id)
        return None if current.status in ("queued", "in_progress") else current

    return wait_until(get_if_ended, "the response to end")
