"""Runs tokenbus as users do: all roles with `tokenbus up`, or one role per command."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path

import anthropic
import httpx2
import openai
import psutil

from tests.support.jetstream import JetStreamInspector
from tests.support.mock_vllm import MockVllmEngine
from tests.support.ports import find_free_port
from tests.support.process import TOKENBUS_EXECUTABLE, Process, kill_processes
from tests.support.waiting import DEFAULT_TIMEOUT_S, wait_until

WORKER_ROLES = ["preprocess", "dispatch", "postprocess"]
ROLES = ["ingress", *WORKER_ROLES]
BROKER_PROCESS = "nats-server"
MODEL_DOWNLOAD_TIMEOUT_S = 600  # The embedded engine may have to download its model.


class Server(Process):
    """A tokenbus command that serves HTTP on `port`."""

    def __init__(self, *arguments: object, port: int, directory: Path, env: Mapping[str, str] | None = None) -> None:
        super().__init__([TOKENBUS_EXECUTABLE, *arguments], directory, env)
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    @functools.cached_property
    def http(self) -> httpx2.Client:
        # A new connection for each request, since tests kill the server between requests.
        limits = httpx2.Limits(max_keepalive_connections=0)
        return httpx2.Client(base_url=self.url, timeout=DEFAULT_TIMEOUT_S, limits=limits, trust_env=False, verify=False)

    @functools.cached_property
    def client(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, http_client=self.http)

    @functools.cached_property
    def anthropic(self) -> anthropic.Anthropic:
        return anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0, http_client=self.http)

    def get_status(self, path: str) -> int | None:
        """Return the HTTP status of GET `path`, or None if the connection fails."""
        assert self.child.poll() is None, f"tokenbus exited with {self.child.returncode}:\n{self.log}"
        try:
            return self.http.get(path).status_code
        except httpx2.TransportError:
            return None

    def wait_until_live(self) -> None:
        wait_until(lambda: self.get_status("/health/live") == 200, "tokenbus to listen")

    def wait_until_ready(self, timeout_s: float = 2 * DEFAULT_TIMEOUT_S) -> None:
        wait_until(lambda: self.get_status("/health/ready") == 200, "tokenbus to be ready", timeout_s)

    def list_models(self) -> set[str]:
        return {model.id for model in self.client.models.list()}


class Stack(Server):
    """`tokenbus up` with `engines` as its backends, or with the embedded engine if there are none."""

    def __init__(
        self,
        directory: Path,
        *engines: MockVllmEngine,
        options: tuple[object, ...] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.engines = engines
        self.data_dir = directory / "data"
        port = find_free_port()
        backend_options = [argument for engine in engines for argument in ("--backend", engine.url)]
        arguments = ["up", "--port", port, "--data-dir", self.data_dir, *backend_options, *options]
        super().__init__(*arguments, port=port, directory=directory, env=env)

    def start(self) -> None:
        """Start, or start again on the same port and data, and wait until every engine's model is served."""
        super().start()
        try:
            self.wait_until_ready(2 * DEFAULT_TIMEOUT_S if self.engines else MODEL_DOWNLOAD_TIMEOUT_S)
            wait_until(
                lambda: self.list_models() >= {engine.name for engine in self.engines}, "every model to be listed"
            )
        except BaseException:
            self.kill()
            raise

    @property
    def broker_url(self) -> str:
        return (self.data_dir / "broker.url").read_text().strip()

    @property
    def jetstream(self) -> JetStreamInspector:
        return JetStreamInspector(self.broker_url)

    def find_process(self, name: str) -> psutil.Process:
        """Wait for the child process `name` and return it. `name` is a role, "engine" or "nats-server"."""

        def find_match() -> psutil.Process | None:
            for process in self.list_processes()[1:]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process_names = [process.name()] if name == BROKER_PROCESS else process.cmdline()
                    if name in process_names:
                        return process
            return None

        return wait_until(find_match, f"a {name} process")

    def kill_role(self, name: str) -> None:
        kill_processes(self.find_process(name))


def create_ingress(directory: Path, broker_url: str, *options: object, env: Mapping[str, str] | None = None) -> Server:
    port = find_free_port()
    return Server("ingress", "--port", port, "--nats", broker_url, *options, port=port, directory=directory, env=env)


def create_worker(directory: Path, broker_url: str, role: str, *options: object) -> Process:
    return Process([TOKENBUS_EXECUTABLE, "worker", role, "--nats", broker_url, *options], directory)
