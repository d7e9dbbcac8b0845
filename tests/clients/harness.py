"""Runs real clients, as docs/clients.md configures them, against a mock engine in an isolated network namespace."""

import contextlib
import itertools
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tests.support.mock_vllm import MockVllmEngine
from tests.support.model import ModelFixture, build_model
from tests.support.recorded_request import RecordedRequest
from tests.support.script import Script
from tests.support.stack import Stack
from tokenbus.workers.preprocess.escaping import find_common_prefix

DOCS_PATH = Path(__file__).parents[2] / "docs" / "clients.md"
DOCUMENTED_URL = "http://127.0.0.1:8000"
CONTEXT_LENGTH = 60_000
CLIENT_TIMEOUT_S = 90
TEMPLATES = ["qwen3_coder", "qwen3_6"]


def enter_network_namespace() -> None:
    """Start this script again in a network namespace that has only loopback."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    with tempfile.TemporaryDirectory() as directory:
        build_model(Path(directory))  # Downloads the templates and the tokenizer while the network is reachable.
    os.environ["PATH"] += ":/usr/sbin"
    os.execvp("unshare", ["unshare", "--net", *(["--map-root-user"] if os.getuid() else []), *sys.orig_argv])


def read_docs_example(heading: str, language: str, url: str = DOCUMENTED_URL) -> str:
    """Return the first `language` code block after `heading` in docs/clients.md, with `url` as its base URL."""
    section = DOCS_PATH.read_text().partition(f"# {heading}\n")[2]
    return re.findall(f"```{language}\n(.*?)```", section, re.DOTALL)[0].replace(DOCUMENTED_URL, url)


class ToolCallingEngine(MockVllmEngine):
    """Responds with `generate_output(request)`, preceded by reasoning if the prompt ends with `<think>`."""

    generate_output: Callable[[RecordedRequest], str]

    def __init__(self, model: ModelFixture) -> None:
        super().__init__(model, context_length=CONTEXT_LENGTH, assign_script=self._assign_output_script)

    def _assign_output_script(self, request: RecordedRequest) -> None:
        reasoning = f"Step {len(self.requests)}.\n</think>\n\n" if request.prompt.endswith("<think>\n") else ""
        request.script = Script(self.model, reasoning + self.generate_output(request))


@contextlib.contextmanager
def run_stack(template: str) -> Iterator[tuple[Stack, ToolCallingEngine]]:
    command = shlex.split(read_docs_example("Coding agents and SDKs", "sh"))
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        options = tuple(command[command.index("--alias") :])
        with (
            ToolCallingEngine(build_model(directory / "model", template)) as engine,
            Stack(directory, engine, options=options) as stack,
        ):
            yield stack, engine


def run_client(
    command: list[object], home: Path, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run `command` with only PATH, HOME and `env` set. The result's `stdout` includes stderr."""
    (home / "project").mkdir(parents=True, exist_ok=True)
    return subprocess.run(
        [str(argument) for argument in command],
        cwd=home / "project",
        env={"PATH": os.environ["PATH"], "HOME": str(home), **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=CLIENT_TIMEOUT_S,
    )


def assert_prompts_prefix_chained(requests: list[RecordedRequest]) -> None:
    """Assert that each prompt extends the previous one. Only that prompt's last token may be retokenized."""
    for previous_request, next_request in itertools.pairwise(requests):
        mismatch_index = len(find_common_prefix(previous_request.prompt, next_request.prompt))
        previous_excerpt, next_excerpt = (
            request.prompt[max(0, mismatch_index - 200) : mismatch_index + 400]
            for request in (previous_request, next_request)
        )
        assert next_request.prompt.startswith(previous_request.prompt), (
            f"A prompt changed:\n{previous_excerpt!r}\n{next_excerpt!r}"
        )
        assert next_request.prompt_ids[: len(previous_request.prompt_ids) - 1] == previous_request.prompt_ids[:-1], (
            "A prompt's tokens changed."
        )


def run_check(title: str, check: Callable[..., None], **arguments: object) -> bool:
    """Call `check` with `arguments`, print the result under `title`, and return whether it passed."""
    try:
        check(**arguments)
    except (AssertionError, subprocess.TimeoutExpired) as error:
        print(f"FAILED {title}: {error}", flush=True)
        return False
    print(f"passed {title}", flush=True)
    return True
