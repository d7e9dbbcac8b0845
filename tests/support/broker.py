"""Runs a NATS server with JetStream and default limits."""

import contextlib
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.ports import find_free_port
from tests.support.process import Process
from tests.support.waiting import wait_until

NATS_IMAGE = "nats:2"
NATS_PORT = 4222
# Debian installs it in /usr/sbin.
NATS_SERVER = shutil.which("nats-server", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


@contextlib.contextmanager
def run_broker(directory: Path) -> Iterator[str]:
    """Run a broker that stores in `directory`, or in a container if TOKENBUS_TEST_DOCKER is 1, and yield its URL."""
    broker = _run_in_container() if os.environ.get("TOKENBUS_TEST_DOCKER") == "1" else _run_locally(directory)
    with broker as url:
        wait_until(lambda: _is_accepting_connections(url), "the broker to start")
        yield url


@contextlib.contextmanager
def _run_in_container() -> Iterator[str]:
    from testcontainers.core.container import DockerContainer

    with DockerContainer(NATS_IMAGE).with_command("--jetstream").with_exposed_ports(NATS_PORT) as container:
        yield f"nats://{container.get_container_host_ip()}:{container.get_exposed_port(NATS_PORT)}"


@contextlib.contextmanager
def _run_locally(directory: Path) -> Iterator[str]:
    assert NATS_SERVER, "these tests need nats-server on PATH, or Docker and TOKENBUS_TEST_DOCKER=1"
    port = find_free_port()
    with Process(
        [NATS_SERVER, "--addr", "127.0.0.1", "--port", port, "--jetstream", "--store_dir", directory], directory
    ):
        yield f"nats://127.0.0.1:{port}"


def _is_accepting_connections(url: str) -> bool:
    address = urlsplit(url)
    try:
        with socket.create_connection((address.hostname, address.port), timeout=5) as connection:
            return connection.recv(4) == b"INFO"
    except OSError:
        return False
