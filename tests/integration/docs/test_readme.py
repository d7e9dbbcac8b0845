"""Runs the README's examples as they are printed. Only the server's port and data directory differ."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.process import build_environment
from tests.support.stack import Stack

pytestmark = [pytest.mark.embedded_engine, pytest.mark.timeout(900)]  # The first run downloads the models.

README_PATH = Path(__file__).parents[3] / "README.md"
README_URL = "http://127.0.0.1:8000"
CODE_BLOCKS = re.findall(r"^```\w+\n(.*?)^```", README_PATH.read_text(), re.DOTALL | re.MULTILINE)
# Text that identifies each code block, in order. These tests run the second to the fourth.
BLOCK_KEYWORDS = ["./dev test", "previous_response_id", "tokenbus batch", "/v1/embeddings", "vllm serve", "uv tool"]


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        yield stack


def find_code_block(keyword):
    (block,) = [block for block in CODE_BLOCKS if keyword in block]
    return block


def run_example(interpreter, source, stack):
    """Run `source` against `stack`, in a directory that has a `.venv` as a checkout does. Return its stdout."""
    if not (stack.directory / ".venv").exists():
        (stack.directory / ".venv").symlink_to(sys.prefix)
    result = subprocess.run(
        [*interpreter, "-c", source.replace(README_URL, stack.url)],
        cwd=stack.directory,
        env=build_environment({"TOKENBUS_URL": stack.url, "no_proxy": "127.0.0.1"}),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_printed_request(stack):
    """Run the curl command that `tokenbus up` prints at startup, and return the response body."""
    command = stack.wait_for_log(r"curl .*\n.*\n")
    return json.loads(run_example(["sh", "-e"], command, stack))


def test_block_keywords_match_every_code_block_in_order():
    assert [find_code_block(keyword) for keyword in BLOCK_KEYWORDS] == CODE_BLOCKS


def test_curl_command_printed_at_startup_succeeds(stack):
    assert "Paris" in run_printed_request(stack)["output"][0]["content"][0]["text"]


def test_tool_loop_example_prints_the_tool_result(stack):
    output = run_example([sys.executable], find_code_block("previous_response_id"), stack)
    assert "21" in output
    assert "sunny" in output


def test_batch_example_returns_200_for_every_line(stack):
    run_example(["sh", "-e"], find_code_block("tokenbus batch"), stack)
    results = map(json.loads, (stack.directory / "answers.jsonl").read_text().splitlines())
    assert [result["response"]["status_code"] for result in results] == [200] * 20


def test_embeddings_example_returns_a_vector(enter_context, tmp_path):
    up_command, request = find_code_block("/v1/embeddings").split("\n", 1)
    stack = enter_context(Stack(tmp_path, options=tuple(shlex.split(up_command.removeprefix("./dev up")))))
    for body in (json.loads(run_example(["sh", "-e"], request, stack)), run_printed_request(stack)):
        assert len(body["data"][0]["embedding"]) == 384


def test_vllm_example_installs_grpc_server_and_listens_on_loopback():
    assert "smg-grpc-servicer" in find_code_block("vllm serve")
    assert "--host 127.0.0.1" in find_code_block("vllm serve")
