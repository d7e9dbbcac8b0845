"""`tokenbus batch`: runs a JSON Lines file of requests as a batch, and writes the results in input order."""

import contextlib
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any

import httpx2
import msgspec
from tqdm import tqdm

from tokenbus.apis.batches.file_format import FileFormatError, convert_to_plain_text
from tokenbus.apis.batches.input_file import enumerate_lines
from tokenbus.apis.batches.line_decoder import encode_lenient_json
from tokenbus.schemas.settings import Settings, split_api_key

POLL_INTERVAL_S = 0.5
POLL_RETRY_TIMEOUT_S = 120
HTTP_TIMEOUT_S = 120
EXIT_LINES_FAILED = 1
EXIT_COMMAND_FAILED = 2
_DEFAULT_ENDPOINT = "/v1/responses"
# The server's --max-file-mb is unknown, so a file may also exceed the local value if it expands by less than this.
_MAX_COMPRESSION_RATIO = 100
_RETRYABLE_HTTP_STATUSES = (429, 502, 503)
_TERMINAL_STATUSES = ("completed", "failed", "expired", "cancelled")


class _ResultLine(msgspec.Struct):
    id: str  # Ids sort in input order.


class BatchCommandError(Exception):
    """A failure that attaching to the batch again would not fix."""


def run_batch(settings: Settings, path_or_id: str, output_path: str | None) -> None:
    """Create a batch from a file, or attach to one by id. Write its results to `output_path` or stdout, and exit."""
    headers = {}
    if settings.api_key:
        _, api_key = split_api_key(settings.api_key[0])
        headers["authorization"] = f"Bearer {api_key}"
    url = (settings.url or f"http://127.0.0.1:{settings.http_port}").rstrip("/").removesuffix("/v1")
    batch_id = None
    try:
        with httpx2.Client(base_url=f"{url}/v1", headers=headers, timeout=HTTP_TIMEOUT_S) as client:
            if _is_batch_id(path_or_id):
                batch_id = path_or_id
            elif output_path and Path(output_path).resolve() == Path(path_or_id).resolve():
                raise BatchCommandError("--output is the input file.")
            else:
                batch_id = _create_batch(client, path_or_id, settings)
            batch = _wait_for_batch(client, batch_id)
            with open(output_path, "wb") if output_path else contextlib.nullcontext(sys.stdout.buffer) as output_file:
                _write_results(client, batch, output_file)
    except (BatchCommandError, OSError, httpx2.HTTPError, KeyboardInterrupt) as error:
        if isinstance(error, httpx2.HTTPError):
            message = f"{url} cannot be reached: {error}"
        else:
            message = str(error) or "interrupted."
        if batch_id and not isinstance(error, BatchCommandError):
            message += f"\nTo attach again: tokenbus batch {batch_id}"
        print(f"tokenbus: {message}", file=sys.stderr)
        sys.exit(EXIT_COMMAND_FAILED)
    counts = batch["request_counts"]
    print(f"{batch_id} {batch['status']}: {counts['completed']} succeeded, {counts['failed']} failed", file=sys.stderr)
    sys.exit(EXIT_LINES_FAILED if counts["failed"] else 0)


def _is_batch_id(path_or_id: str) -> bool:
    return path_or_id.startswith("batch_") and not Path(path_or_id).exists() and "." not in path_or_id


def _read_plain_text(path: str, target: IO[bytes], max_file_bytes: int) -> None:
    with open(path, "rb") as input_file, tempfile.TemporaryFile() as seekable_file:  # `path` may be a pipe.
        shutil.copyfileobj(input_file, seekable_file)
        max_bytes = max(max_file_bytes, _MAX_COMPRESSION_RATIO * seekable_file.tell())
        try:
            convert_to_plain_text(seekable_file, target, max_bytes)
        except FileFormatError as error:
            raise BatchCommandError(f"the input file was rejected.\n{error}") from None
    target.seek(0)


def _create_batch(client: httpx2.Client, path: str, settings: Settings) -> str:
    """Upload the file at `path`, create a batch from it, and return the batch's id."""
    endpoint = None
    with tempfile.TemporaryFile() as input_file, tempfile.TemporaryFile() as upload_file:
        _read_plain_text(path, input_file, settings.max_file_bytes)
        for line_number, _, raw_line in enumerate_lines(input_file):
            request_line = _parse_request_line(raw_line, line_number, settings.model)
            if request_line:
                endpoint = endpoint or request_line.get("url")
                upload_file.write(encode_lenient_json(request_line) + b"\n")
            else:  # Upload an invalid line unchanged, so that the server reports the error.
                upload_file.write(raw_line + b"\n")
        response = client.post("/files", data={"purpose": "batch"}, files={"file": (Path(path).name, upload_file)})
    file_id = _parse_response(response)["id"]
    body = {"input_file_id": file_id, "endpoint": endpoint or _DEFAULT_ENDPOINT, "completion_window": "24h"}
    batch_id = str(_parse_response(client.post("/batches", json=body))["id"])
    print(f"{batch_id} was accepted.", file=sys.stderr)
    return batch_id


def _parse_request_line(raw_line: bytes, line_number: int, default_model: str | None) -> dict[str, Any] | None:
    """Return `raw_line` as a batch request, wrapping a bare request body. Return None if it is not a JSON object."""
    try:
        line = json.loads(raw_line.decode())
    except ValueError, RecursionError:
        return None
    if not isinstance(line, dict):
        return None
    if "body" not in line:
        line = {"custom_id": line.pop("custom_id", f"line-{line_number}"), "url": _DEFAULT_ENDPOINT, "body": line}
    if isinstance(line["body"], dict):
        line["body"].setdefault("model", default_model or "")
    return line


def _wait_for_batch(client: httpx2.Client, batch_id: str) -> dict[str, Any]:
    """Show a progress bar until the batch ends, and return the final batch object."""
    waiting_reason = None
    with tqdm(unit=" lines", disable=None, leave=False) as progress_bar:
        while (batch := _retrieve_batch(client, batch_id))["status"] not in _TERMINAL_STATUSES:
            if batch.get("waiting_reason") not in (None, waiting_reason):
                progress_bar.write(f"{batch_id} is waiting: {batch['waiting_reason']}", file=sys.stderr)
            waiting_reason = batch.get("waiting_reason")
            counts = batch["request_counts"]
            finished_count = counts["completed"] + counts["failed"]
            if counts["total"] and not progress_bar.total:
                progress_bar.reset(counts["total"])
                # Exclude lines that finished earlier from the displayed rate.
                progress_bar.n = progress_bar.last_print_n = progress_bar.initial = finished_count
            progress_bar.set_postfix_str(f"{batch['status']}, {counts['failed']} failed", refresh=False)
            progress_bar.update(finished_count - progress_bar.n)
            time.sleep(POLL_INTERVAL_S)
    if batch["errors"]:
        messages = ["the input file was rejected."]
        for error in batch["errors"]["data"]:
            messages.append(f"line {error['line']}: {error['message']}" if error["line"] else error["message"])
        raise BatchCommandError("\n".join(messages))
    return batch


def _retrieve_batch(client: httpx2.Client, batch_id: str) -> dict[str, Any]:
    """Retry for up to POLL_RETRY_TIMEOUT_S, so that the command survives a server restart."""
    deadline = time.monotonic() + POLL_RETRY_TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx2.TransportError):
            response = client.get(f"/batches/{batch_id}")
            if response.status_code not in _RETRYABLE_HTTP_STATUSES:
                return _parse_response(response)
        time.sleep(POLL_INTERVAL_S)
    return _parse_response(client.get(f"/batches/{batch_id}"))


def _write_results(client: httpx2.Client, batch: dict[str, Any], output_file: IO[bytes]) -> None:
    """Merge the batch's output and error files into `output_file`, in input order."""
    with tempfile.TemporaryFile() as results:
        for file_id in filter(None, (batch["output_file_id"], batch["error_file_id"])):
            _download_file(client, file_id, results)
        results.seek(0)
        ids_and_offsets = [
            (msgspec.json.decode(text, type=_ResultLine).id, offset) for _, offset, text in enumerate_lines(results)
        ]
        for _, offset in sorted(ids_and_offsets):
            results.seek(offset)
            output_file.write(results.readline())


def _download_file(client: httpx2.Client, file_id: str, target: IO[bytes]) -> None:
    with client.stream("GET", f"/files/{file_id}/content") as response:
        if response.is_error:
            response.read()
            _parse_response(response)  # Raises the error.
        target.writelines(response.iter_bytes())


def _parse_response(response: httpx2.Response) -> dict[str, Any]:
    """Return the JSON body of `response`. Raise BatchCommandError for an error status or an invalid body."""
    try:
        body = dict(response.json())
        if response.is_error:
            raise BatchCommandError(body["error"]["message"])
    except ValueError, KeyError, TypeError:
        raise BatchCommandError(
            f"{response.url} returned HTTP {response.status_code} with an unexpected body."
        ) from None
    return body
