"""Reads the compose files, and runs their services as local processes on loopback."""

import json
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest
import yaml

from tests.support.ports import find_free_port
from tests.support.process import TOKENBUS_EXECUTABLE, Process, build_environment
from tokenbus.cli.broker import NEW_STORE_VERSION, read_broker_version

COMPOSE_DIRECTORY = Path(__file__).parents[2] / "compose"
SEARCH_PATH = os.pathsep.join([str(TOKENBUS_EXECUTABLE.parent), *os.get_exec_path(), "/usr/sbin"])

type Services = dict[str, dict[str, Any]]


def find_executable(name: str) -> str:
    """Return the path of the program `name`, or skip the test if it is not installed."""
    return shutil.which(name, path=SEARCH_PATH) or pytest.skip(f"{name} is not installed")


def run_compose_config(variables: Mapping[str, str], *overlays: str) -> subprocess.CompletedProcess[str]:
    files = ["compose.yaml", *(f"compose.{name}.yaml" for name in overlays)]
    options = [
        "--env-file",
        os.devnull,
        "--profile",
        "mcp",
        *(argument for file in files for argument in ("--file", file)),
    ]
    command = [find_executable("docker-compose"), *options, "config", "--format", "json"]
    return subprocess.run(command, cwd=COMPOSE_DIRECTORY, env=variables, capture_output=True, text=True)


def load_merged_services(variables: Mapping[str, str], *overlays: str) -> Services:
    result = run_compose_config(variables, *overlays)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def load_base_services(variables: Mapping[str, str]) -> Services:
    """Return the services of compose.yaml with `variables` substituted, without running Compose."""

    # Handles `${NAME:-default}` and `${NAME:?error}`.
    def substitute_variable(match: re.Match[str]) -> str:
        name, operator, default = match.groups()
        return variables.get(name, default) if operator == "-" else variables[name]

    source = (COMPOSE_DIRECTORY / "compose.yaml").read_text()
    return yaml.safe_load(re.sub(r"\$\{(\w+):([-?])(.*?)\}", substitute_variable, source))["services"]


class LocalStack:
    """Runs `services` as local processes, replacing only the addresses, ports and mounted directories."""

    def __init__(self, services: Services, directory: Path) -> None:
        self.services = {name: service for name, service in services.items() if not service.get("profiles")}
        self._directory = directory
        self._ports: dict[tuple[str, str], int] = defaultdict(find_free_port)

    def get_address(self, name: str, port: object) -> str:
        """Return the loopback address that replaces the container port `port` of the service `name`."""
        return f"127.0.0.1:{self._ports[name, str(port)]}"

    def create_process(self, name: str, replica_number: int = 1) -> Process:
        service = self.services[name]
        directory = self._directory / f"{name}.{replica_number}"
        directory.mkdir(parents=True, exist_ok=True)
        if "image" in service:  # The broker, which mounts its configuration files.
            for file in (COMPOSE_DIRECTORY / "nats").iterdir():
                config = self._localize_addresses(name, file.read_text())
                if read_broker_version(find_executable("nats-server")) < NEW_STORE_VERSION:  # The image is newer.
                    config = config.replace("sync_interval: always", "")
                (directory / file.name).write_text(config.replace('"/data"', f'"{directory}"'))
        arguments = [
            self._localize_addresses(name, argument).replace("/etc/nats", str(directory))
            for argument in service["command"]
        ]
        command = (
            [find_executable(arguments[0]), *arguments[1:]] if "image" in service else [TOKENBUS_EXECUTABLE, *arguments]
        )
        return Process(command, directory, self._build_service_environment(name))

    def is_healthy(self, name: str) -> bool:
        _, executable, *arguments = (
            self._localize_addresses(name, argument) for argument in self.services[name]["healthcheck"]["test"]
        )
        env = build_environment(self._build_service_environment(name))
        return subprocess.run([find_executable(executable), *arguments], env=env, capture_output=True).returncode == 0

    def _build_service_environment(self, name: str) -> dict[str, str]:
        env = {
            key: self._localize_addresses(name, value or "")
            for key, value in self.services[name]["environment"].items()
        }
        if "TOKENBUS_PORT" in env:
            env["TOKENBUS_HOST"], env["TOKENBUS_PORT"] = self.get_address(name, env["TOKENBUS_PORT"]).split(":")
        return env | {"no_proxy": "127.0.0.1"}

    def _localize_addresses(self, name: str, text: str) -> str:
        """Replace each `host:port` in `text`, as the service `name` resolves it, with a loopback address."""
        hosts = {"0.0.0.0": name, "127.0.0.1": name} | {service_name: service_name for service_name in self.services}
        return re.sub(
            r"([\w.-]+):(\d{4,5})\b(?![\w@])", lambda match: self.get_address(hosts[match[1]], match[2]), text
        )
