"""`tokenbus up`: runs the broker, an engine and every role on one machine."""

import contextlib
import http.client
import json
import logging
import os
import shlex
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from msgspec.structs import replace

from tokenbus.cli.broker import EmbeddedBroker
from tokenbus.cli.exposure import check_exposure
from tokenbus.cli.options import encode_as_environment
from tokenbus.cli.progress import PROGRESS_FD_VARIABLE, ProgressWatchdog
from tokenbus.cli.roles import INTERRUPT_GRACE_S, require_engine_extra
from tokenbus.cli.supervisor import ChildProcess, Supervisor
from tokenbus.schemas.settings import Settings, split_api_key

log = logging.getLogger(__name__)

STARTUP_POLL_INTERVAL_S = 0.1
SUPERVISOR_POLL_INTERVAL_S = 0.25
_LOOPBACK = "127.0.0.1"
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": _LOOPBACK, "::": "::1"}
_EXAMPLE_REQUESTS = {"generate": ("/v1/responses", {"temperature": 0}), "embed": ("/v1/embeddings", {})}


class _SigtermExit(SystemExit):
    """Raised on SIGTERM, which drains running requests, unlike SIGINT and SIGHUP."""


def run_all_roles(settings: Settings, worker_roles: Iterable[str]) -> None:
    check_exposure(settings)
    if not settings.backend:
        require_engine_extra()
    elif settings.model:  # With --backend, --model is an alias for the served model.
        settings = replace(settings, alias=[*settings.alias, f"{settings.model}=*"])
    _check_port(settings.host, settings.http_port)
    broker = None if settings.nats else EmbeddedBroker(settings, _find_free_port())
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _handle_stop_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        signal.signal(signal.SIGHUP, _handle_stop_signal)
    supervisor = Supervisor()
    grace_s = float(INTERRUPT_GRACE_S)
    # During startup, use SIGTERM: on SIGINT, a child that is still importing prints a traceback that hides the cause.
    stop_signal = signal.SIGTERM
    try:
        if broker:
            supervisor.start_stage(broker)
            settings = replace(settings, nats=broker.url)
            _wait_for_startup(supervisor, lambda: _is_listening(broker.port))
        if not settings.backend:
            port = _find_free_port()
            supervisor.start_stage(_make_role_process(replace(settings, host=_LOOPBACK, port=port), "engine"))
            settings = replace(settings, backend=[f"grpc://{_LOOPBACK}:{port}"])
            _wait_for_startup(supervisor, lambda: _is_listening(port))
        supervisor.start_stage(
            *(_make_role_process(settings, "worker", role) for role in worker_roles if role != "jobs")
        )
        # The two coordinators drain at the same time, while the workers that they use still run.
        supervisor.start_stage(_make_role_process(settings, "worker", "jobs"), _make_role_process(settings, "ingress"))
        _wait_for_startup(supervisor, lambda: _try_print_example_request(settings))
        stop_signal = signal.SIGINT
        while True:
            time.sleep(SUPERVISOR_POLL_INTERVAL_S)
            _log_exits(supervisor.poll_children())
    except _SigtermExit:
        grace_s = settings.drain_seconds
        stop_signal = signal.SIGTERM
    finally:
        supervisor.stop_children(stop_signal, grace_s + INTERRUPT_GRACE_S)
        if broker:
            broker.close()


def _make_role_process(settings: Settings, *arguments: str) -> ChildProcess:
    # -P keeps the current directory out of sys.path, where a user's modules could shadow ours.
    command = [sys.executable, "-P", "-m", "tokenbus", *arguments]
    watchdog = ProgressWatchdog()
    return ChildProcess(
        name=arguments[-1],
        command=command,
        environment=os.environ | encode_as_environment(settings) | {PROGRESS_FD_VARIABLE: str(watchdog.report_fd)},
        inherited_fds=(watchdog.report_fd,),
        watchdog=watchdog,
    )


def _wait_for_startup(supervisor: Supervisor, is_ready: Callable[[], bool]) -> None:
    """Poll until `is_ready` returns True. Exit if a child fails, because a restart will not fix a startup error."""
    while not is_ready():
        time.sleep(STARTUP_POLL_INTERVAL_S)
        exited_children = supervisor.poll_children()
        for child, exit_status in exited_children:
            if exit_status > 0:  # A negative status means that a signal killed it.
                raise SystemExit(f"tokenbus: {child.name} could not start.")
        _log_exits(exited_children)


def _log_exits(exited_children: list[tuple[ChildProcess, int]]) -> None:
    for child, exit_status in exited_children:
        log.warning("%s ended with status %d and will be restarted", child.name, exit_status)


def _handle_stop_signal(signal_number: int, frame: object) -> NoReturn:
    log.info("stopping on %s", signal.Signals(signal_number).name)
    raise _SigtermExit(0) if signal_number == signal.SIGTERM else SystemExit(0)


def _find_free_port() -> int:
    return _check_port(_LOOPBACK, 0)


def _check_port(host: str, port: int) -> int:
    """Bind and release `port`, and return the bound port number. Exit if it is unavailable."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise SystemExit(f"tokenbus: cannot listen on {host} port {port}: {error.strerror}") from None


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_LOOPBACK, port)) == 0


def _try_print_example_request(settings: Settings) -> bool:
    """If a model is ready, print an example curl command and return True."""
    host = _LOOPBACK_BY_WILDCARD.get(settings.host, settings.host)
    _, api_key = split_api_key(settings.api_key[0] if settings.api_key else "")
    try:
        with contextlib.closing(http.client.HTTPConnection(host, settings.http_port, timeout=1)) as connection:
            connection.request("GET", "/v1/models", headers={"x-api-key": api_key})
            model = json.load(connection.getresponse())["data"][0]
    except OSError, http.client.HTTPException, IndexError:
        return False
    url_host = f"[{host}]" if ":" in host else host
    url = f"http://{url_host}:{settings.http_port}"
    path, fields = _EXAMPLE_REQUESTS[model["task"]]
    body = shlex.quote(json.dumps({"model": model["id"], "input": "What is the capital of France?", **fields}))
    print(f"\ntokenbus serves {model['id']} at {url} (API docs: {url}/docs). Try:\n")
    auth_option = ' -H "Authorization: Bearer $YOUR_KEY"' if settings.api_key else ""
    print(f"  curl {url}{path} -H 'Content-Type: application/json'{auth_option} \\\n    -d {body}\n", flush=True)
    return True
