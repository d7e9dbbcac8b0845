"""Runs the Python and shell examples of the user guides as printed, against a mock engine. Only the URL differs."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.attachments import make_png
from tests.support.mcp_server import MockMcpServer
from tests.support.mock_vllm import DEFAULT_OUTPUT, MockVllmEngine
from tests.support.model import build_model
from tests.support.process import TOKENBUS_EXECUTABLE, build_environment
from tests.support.script import Script
from tests.support.stack import Stack

DOCS_DIRECTORY = Path(__file__).parents[3] / "docs"
DOCUMENTED_URL = "http://127.0.0.1:8000"
MODEL_NAME = "ibm-granite/granite-4.0-350m"
# Each page, with text that its examples must print.
EXPECTED_OUTPUT = {
    "quickstart.md": DEFAULT_OUTPUT,
    "tool-calling.md": "forecast get_weather",
    "structured-output.md": "name='Alice' age=30",
    "streaming.md": DEFAULT_OUTPUT,
    "conversations.md": DEFAULT_OUTPUT,
    "attachments.md": DEFAULT_OUTPUT,
    "jobs.md": DEFAULT_OUTPUT,
    "mcp.md": "42 coins",
    "clients.md": DEFAULT_OUTPUT,
    "api/completions.md": DEFAULT_OUTPUT,
}
# Text that identifies the examples that are not run, with the reason.
SKIPPED_EXAMPLES = {
    "./dev up": "starts a server; the stack fixture replaces it",
    "tokenbus up": "starts a server; the stack fixture replaces it",
    "MCPServer(": "listens on a fixed port; MockMcpServer replaces it",
    "pip install": "installs packages",
    "/v1/embeddings": "needs an embedding model; test_readme.py sends the same request",
    "from agents import": "needs openai-agents; tests/clients/sdks.py runs it",
    "tests.clients": "needs third-party clients and a network namespace",
}
# Makes an HTTP error status fail the example.
SHELL_PRELUDE = 'curl() { command curl --fail-with-body --silent --show-error "$@"; }\n'


@dataclass(frozen=True)
class Example:
    language: str
    source: str


def read_examples(page):
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", (DOCS_DIRECTORY / page).read_text(), re.DOTALL | re.MULTILINE)
    return [Example(language, source) for language, source in blocks]


def choose_output(prompt):
    """Return the output that a cooperative model would generate for `prompt`."""
    last_turn = prompt.rpartition("<|im_start|>user")[2]
    if "<tool_response>" in last_turn:
        return DEFAULT_OUTPUT
    if tool_name := re.search(r"\w*get_weather|shop__price", prompt):
        arguments = '{"fruit": "apple"}' if tool_name[0] == "shop__price" else '{"city": "Paris"}'
        return f'<tool_call>\n{{"name": "{tool_name[0]}", "arguments": {arguments}}}\n</tool_call>'
    if "as JSON" in last_turn:
        return '{"name": "Alice", "age": 30}'
    return DEFAULT_OUTPUT


@pytest.fixture(scope="module")
def docs_stack(tmp_path_factory):
    text_model = build_model(tmp_path_factory.mktemp("text_model"), "qwen2_5")
    vision_model = build_model(tmp_path_factory.mktemp("vision_model"), "qwen3_vl", small=True)

    def assign_script(request):
        request.script = Script(text_model, choose_output(request.prompt))

    with (
        MockVllmEngine(text_model, name=MODEL_NAME, assign_script=assign_script) as text_engine,
        MockVllmEngine(vision_model, name="vision-model", supports_vision=True, accepts_media=True) as vision_engine,
        MockMcpServer() as mcp_server,
    ):
        options = ("--alias", f"coder={MODEL_NAME}", "--mcp-server", f"shop={mcp_server.url}")
        with Stack(tmp_path_factory.mktemp("stack"), text_engine, vision_engine, options=options) as stack:
            yield stack


@pytest.mark.parametrize("page", EXPECTED_OUTPUT)
def test_examples_run_as_printed(page, docs_stack, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "photo.png").write_bytes(make_png((255, 0, 0)))
    search_path = f"{TOKENBUS_EXECUTABLE.parent}{os.pathsep}{os.environ['PATH']}"
    environment = build_environment({"TOKENBUS_URL": docs_stack.url, "PATH": search_path})
    namespace = {"__name__": "__main__"}  # Shared, since a Python example continues the earlier ones on its page.
    for example in read_examples(page):
        if any(keyword in example.source for keyword in SKIPPED_EXAMPLES):
            continue
        source = example.source.replace(DOCUMENTED_URL, docs_stack.url)
        if example.language == "python":
            exec(compile(source, f"<example in {page}>", "exec"), namespace)
        else:
            subprocess.run(["sh", "-ec", SHELL_PRELUDE + source], env=environment, check=True)
    assert EXPECTED_OUTPUT[page] in capfd.readouterr().out


@pytest.mark.parametrize("keyword", SKIPPED_EXAMPLES)
def test_skipped_example_exists(keyword):
    assert any(keyword in example.source for page in EXPECTED_OUTPUT for example in read_examples(page))
