"""Runs schemathesis against `tokenbus up` on the mock engine. It fails on a 5xx, a crash or a response over 1 s."""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tests.support.messages import DEFAULT_MESSAGES
from tests.support.mock_vllm import MockVllmEngine
from tests.support.model import build_model
from tests.support.stack import Stack

MAX_RESPONSE_TIME_S = 1
REQUEST_TIMEOUT_S = 10
CONTEXT_LENGTH = 4096  # Bounds the output of a request with `ignore_eos` or `min_tokens`.
RESOURCES_PER_TYPE = 10


def create_resources(stack: Stack, model_name: str) -> dict[str, list[str]]:
    """Store some resources, and return their ids by the name of the parameter or field that takes them."""
    client = stack.client
    body = {"model": model_name, "messages": DEFAULT_MESSAGES, "max_tokens": 5}
    line = json.dumps({"custom_id": "a", "body": body}).encode()
    indexes = range(RESOURCES_PER_TYPE)
    response_ids = [client.responses.create(model=model_name, input="Hi").id for _ in indexes]
    conversation_ids = [client.conversations.create(items=DEFAULT_MESSAGES).id for _ in indexes]
    file_ids = [client.files.create(file=line, purpose="batch").id for _ in indexes]
    batch = client.batches.create(input_file_id=file_ids[0], endpoint="/v1/chat/completions", completion_window="24h")
    message_batch = stack.anthropic.messages.batches.create(requests=[{"custom_id": "a", "params": body}])
    return {
        "response_id": response_ids,
        "previous_response_id": response_ids,
        "conversation_id": conversation_ids,
        "item_id": [
            client.conversations.items.list(conversation_id).data[0].id for conversation_id in conversation_ids
        ],
        "file_id": file_ids,
        "input_file_id": file_ids,
        "batch_id": [batch.id, message_batch.id],
    }


def restrict_values(document: dict[str, Any], values_by_name: dict[str, list[str]]) -> None:
    """Make the valid values of ids and model names those that exist, so that requests get past their lookups."""
    for schema in document["components"]["schemas"].values():
        properties = schema.get("properties", {})
        for name in properties.keys() & values_by_name.keys():
            properties[name] = {"type": "string", "enum": values_by_name[name]}
    for operations in document["paths"].values():
        for operation in operations.values():
            for parameter in operation.get("parameters", ()):
                if parameter["name"] in values_by_name:
                    parameter["schema"] = {"type": "string", "enum": values_by_name[parameter["name"]]}


def remove_unsupported_fields(document: dict[str, Any]) -> None:
    """Remove the fields that always get a 400. Nearly every generated body would otherwise set one."""
    for schema in document["components"]["schemas"].values():
        properties = schema.get("properties", {})
        for name, field in list(properties.items()):
            if "gets a 400" in field.get("description", ""):
                del properties[name]


def run_schemathesis(uv: str, document_path: Path, url: str, seconds: int) -> bool:
    """Return whether every response passed the checks. schemathesis prints a curl command for each failure."""
    command = [
        *(uv, "tool", "run", "schemathesis", "run", document_path, "--url", url),
        *("--max-time", seconds, "--phases", "fuzzing", "--continue-on-failure", "--no-shrink"),
        *("--checks", "not_a_server_error", "--max-response-time", MAX_RESPONSE_TIME_S),
        *("--request-timeout", REQUEST_TIMEOUT_S, "--suppress-health-check", "all", "--warnings", "off"),
    ]
    return subprocess.run(list(map(str, command)), cwd=document_path.parent).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="duration of the fuzzing")
    parser.add_argument("--uv", default="uv", help="uv executable, which installs and runs schemathesis")
    arguments = parser.parse_args()
    if not (uv := shutil.which(arguments.uv)):
        parser.error(f"{arguments.uv} was not found. Put uv on PATH, or pass --uv.")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        engine = MockVllmEngine(build_model(directory / "model"), context_length=CONTEXT_LENGTH, is_load_test=True)
        with engine, Stack(directory / "stack", engine) as stack:
            document = stack.http.get("/openapi.json").json()
            restrict_values(document, {"model": [engine.name], **create_resources(stack, engine.name)})
            remove_unsupported_fields(document)
            document_path = directory / "openapi.json"
            document_path.write_text(json.dumps(document))
            processes = stack.list_processes()
            has_passed = run_schemathesis(str(Path(uv).absolute()), document_path, stack.url, arguments.seconds)
            crash_count = len(set(processes) - set(stack.list_processes()))
            metric_lines = stack.http.get("/metrics").text.splitlines()
            # These show how many requests passed validation and reached the workers.
            print(*(line for line in metric_lines if line.startswith("tokenbus_requests_total")), sep="\n")
            # A failure after the headers of a stream, or in a job, has no HTTP status.
            error_lines = [line for line in stack.log.splitlines() if '"level":"error"' in line or "Traceback" in line]
    print(*error_lines, f"Crashed processes: {crash_count}. Logged errors: {len(error_lines)}.", sep="\n")
    raise SystemExit(0 if has_passed and not crash_count and not error_lines else 1)


if __name__ == "__main__":
    main()
