"""Runs each broker, engine and role as a separate process, so that a scenario can kill or suspend any one."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import httpx2

from tests.support.broker import NATS_SERVER
from tests.support.model import ModelFixture
from tests.support.ports import find_free_port
from tests.support.process import Process
from tests.support.stack import WORKER_ROLES, Server, create_ingress, create_worker
from tests.support.waiting import wait_until

REPOSITORY_ROOT = Path(__file__).parents[3]
JOIN_TIMEOUT_S = 60


class Fleet(contextlib.ExitStack):
    """Starts processes with their files under `directory`, and kills them on exit."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory
        self.brokers: list[Process] = []
        self.engines: dict[str, Process] = {}  # By URL.
        self.workers: list[Process] = []
        self.ingresses: list[Server] = []

    def start_brokers(self, count: int = 1) -> None:
        """Start `count` brokers, as a cluster if there are several. A broker's name is its index."""
        client_ports = [find_free_port() for _ in range(count)]
        monitoring_ports = [find_free_port() for _ in range(count)]
        route_urls = [f"nats://127.0.0.1:{find_free_port()}" for _ in range(count)]
        self.broker_url = ",".join(f"nats://127.0.0.1:{port}" for port in client_ports)
        self._monitoring_url = f"http://127.0.0.1:{monitoring_ports[0]}"
        for index in range(count):
            directory = self.directory / f"broker{index}"
            command = [NATS_SERVER, "--name", index, "--jetstream", "--store_dir", directory]
            command += ["--addr", "127.0.0.1", "--port", client_ports[index], "--http_port", monitoring_ports[index]]
            if count > 1:
                command += ["--cluster_name", "fleet", "--cluster", route_urls[index], "--routes", ",".join(route_urls)]
            self.brokers.append(self.enter_context(Process(command, directory)))

    def get_stream_leader(self, stream_name: str) -> Process:
        accounts = httpx2.get(f"{self._monitoring_url}/jsz?streams=true", trust_env=False).json()["account_details"]
        streams = {stream["name"]: stream for account in accounts for stream in account["stream_detail"]}
        return self.brokers[int(streams[stream_name]["cluster"]["leader"])]

    def start_engines(self, model: ModelFixture, count: int, token_interval_s: float) -> None:
        for _ in range(count):
            port = find_free_port()
            arguments = [model.directory, port, token_interval_s]
            command = [sys.executable, "-m", "tests.support.fleet.stateless_engine", *arguments]
            engine = Process(command, self.directory / f"engine{port}", {"PYTHONPATH": str(REPOSITORY_ROOT)})
            self.engines[f"grpc://127.0.0.1:{port}"] = self.enter_context(engine)

    def start_roles(
        self, roles: Sequence[str] = WORKER_ROLES, ingress_count: int = 1, backend_urls: Sequence[str] = ()
    ) -> None:
        """Start a worker for each of `roles` and the ingresses, and wait until all of them can take requests."""
        backend_urls = backend_urls or list(self.engines)
        replica_options = ("--replicas", len(self.brokers))
        options = [*replica_options, *(argument for url in backend_urls for argument in ("--backend", url))]
        for index, role in enumerate(roles):
            worker = create_worker(self.directory / f"{role}{index}", self.broker_url, role, *options)
            self.workers.append(self.enter_context(worker))
        for index in range(ingress_count):
            ingress = create_ingress(self.directory / f"ingress{index}", self.broker_url, *replica_options)
            self.ingresses.append(self.enter_context(ingress))
        for ingress in self.ingresses:
            ingress.wait_until_ready()

        def have_all_joined() -> bool:
            metrics = self.ingresses[0].http.get("/metrics").text
            process_count = metrics.count("\nprocess_open_fds{")
            engine_connection_count = metrics.count("\ntokenbus_engine_requests{")
            expected_connection_count = len(backend_urls) * roles.count("dispatch")
            return process_count == len(roles) + ingress_count and engine_connection_count == expected_connection_count

        wait_until(have_all_joined, "every process to join", JOIN_TIMEOUT_S)

    def sum_metric(self, name: str) -> float:
        """Return the sum of all samples of the metric `name`."""
        lines = self.ingresses[0].http.get("/metrics").text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name + "{"))
