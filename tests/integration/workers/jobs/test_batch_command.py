"""`tokenbus batch`."""

import gzip
import json
import os
import threading

import pytest

from tests.support.batches import (
    create_batch,
    get_batch_results,
    get_result_text,
    make_batch_file,
    make_request_bodies,
    wait_for_batch_end,
)
from tests.support.process import run_tokenbus
from tests.support.stack import Stack
from tokenbus.schemas.settings import DEFAULT_MODEL


def run_batch_command(stack, source, output_path):
    """Run `tokenbus batch` on `source`, a path or batch id. Return the process and its output entries, or None."""
    process = run_tokenbus("batch", source, "--url", stack.url, "--output", output_path)
    if not output_path.exists():
        return process, None
    return process, [json.loads(line) for line in output_path.read_bytes().splitlines()]


def test_batch_command_preserves_order_of_lines_without_custom_id_and_exits_1_when_line_fails(stack, tmp_path):
    source = tmp_path / "in.jsonl"
    bodies = [{"input": f"Question {number}", "temperature": -1 if number == 3 else 0} for number in range(20)]
    source.write_text("\n".join(map(json.dumps, bodies)))
    process, entries = run_batch_command(stack, source, tmp_path / "out.jsonl")
    assert process.returncode == 1 and "19 succeeded, 1 failed" in process.stdout
    assert [entry["custom_id"] for entry in entries] == [f"line-{number}" for number in range(1, 21)]
    assert entries[3]["response"]["status_code"] == 400


def test_batch_command_attaches_to_batch_when_input_file_is_deleted(stack, client, tmp_path):
    batch = wait_for_batch_end(client, create_batch(client, make_batch_file(make_request_bodies(20))))
    client.files.delete(batch.input_file_id)
    process, entries = run_batch_command(stack, batch.id, tmp_path / "out.jsonl")
    assert (process.returncode, entries) == (0, get_batch_results(client, batch))


def test_batch_command_reads_gzip_from_named_pipe_and_names_invalid_value(stack, tmp_path):
    source = tmp_path / "in.jsonl"
    os.mkfifo(source)
    content = gzip.compress(b'{"custom_id": 7, "input": "Hi", "max_output_tokens": 40.0}\r{"input": "\\ud83d"}')
    threading.Thread(target=source.write_bytes, args=[content], daemon=True).start()
    process, (valid_entry, invalid_entry) = run_batch_command(stack, source, tmp_path / "out.jsonl")
    assert (process.returncode, valid_entry["custom_id"], get_result_text(valid_entry)) == (1, "7", "Hello there.")
    assert "unpaired surrogate" in invalid_entry["response"]["body"]["error"]["message"]


@pytest.mark.parametrize("line", ['{"input": ', '{"input": "Hi"},'])
def test_batch_command_rejects_malformed_file_with_line_number(stack, tmp_path, line):
    source = tmp_path / "in.jsonl"
    source.write_text(f'{{"input": "Hi"}}\n\n{line}\n')
    process, entries = run_batch_command(stack, source, tmp_path / "out.jsonl")
    assert (process.returncode, entries) == (2, None)
    assert "line 3: The line is not valid JSON" in process.stdout


@pytest.mark.embedded_engine
@pytest.mark.timeout(900)  # The first run downloads the model.
def test_default_model_completes_batch_through_sdk_and_command(enter_context, tmp_path):
    stack = enter_context(Stack(tmp_path))
    source = tmp_path / "in.jsonl"
    bodies = [
        {"model": DEFAULT_MODEL, "input": f"What is {number} + 1?", "max_output_tokens": 4, "temperature": 0}
        for number in range(20)
    ]
    source.write_bytes(make_batch_file(bodies))
    batch = wait_for_batch_end(stack.client, create_batch(stack.client, source.read_bytes()))
    sdk_results = get_batch_results(stack.client, batch)
    process, command_results = run_batch_command(stack, source, tmp_path / "out.jsonl")
    assert (process.returncode, len(command_results)) == (0, 20)
    assert all(map(get_result_text, sdk_results + command_results))
