"""Runs one role in this process until it receives a signal."""

import asyncio
import contextlib
import gc
import os
import resource
import signal
import sys
from collections.abc import Callable, Collection, Coroutine
from importlib.util import find_spec
from typing import Any, cast

import uvloop

from tokenbus.bus.signal import Signal
from tokenbus.cli.config_reload import ConfigReloader
from tokenbus.cli.exposure import check_exposure
from tokenbus.cli.progress import get_progress_fd, report_progress_forever
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.membership import ProcessRole
from tokenbus.schemas.settings import DEFAULT_MODEL, Settings

DEFAULT_ENGINE_PORT = 50051
INTERRUPT_GRACE_S = 2  # The drain timeout after SIGINT, and the time that a role gets to exit after its drain.
_ENGINE_MODULES = ("llguidance", "ml_dtypes", "onnx", "onnxruntime", "safetensors")
_FALLBACK_MAX_OPEN_FILES = 10_240  # For macOS, whose hard limit is "unlimited" but cannot be the soft limit.

# The argument is resolved on the first signal, with the number of seconds for which the role may drain.
type RoleMain = Callable[[asyncio.Future[float]], Coroutine[Any, Any, None]]


def run_role(
    role: str, settings: Settings, read_settings: Callable[[], Settings], setting_names: Collection[str]
) -> None:
    """`read_settings` rereads the configuration, for reloading. The role uses the options in `setting_names`."""
    if role != "engine":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Workers use numpy only to pack token ids.
    if role == "dispatch":
        _reduce_grpc_context_switches()
    _raise_open_file_limit()
    settings_changed = Signal[[Settings]]()
    role_main = _load_engine(settings) if role == "engine" else _load_bus_role(role, settings, settings_changed)
    reloader = (
        ConfigReloader(settings, read_settings, settings_changed.emit, setting_names) if settings.config else None
    )
    # Requests create few reference cycles, and each full collection would traverse every imported object.
    gc.freeze()
    gc.set_threshold(20_000)
    try:
        uvloop.run(_run_until_signal(role_main, settings.drain_seconds, reloader))
    except (ApiError, ConnectionError) as error:
        raise SystemExit(f"tokenbus: {error}") from None


def require_engine_extra() -> None:
    """Exit with installation instructions unless the embedded engine's dependencies are installed."""
    if all(map(find_spec, _ENGINE_MODULES)):
        return
    cause = "is not installed"
    if sys.version_info >= (3, 15):  # Matches onnxruntime's marker in pyproject.toml.
        cause = f"needs onnxruntime, which has no build for Python {sys.version_info.major}.{sys.version_info.minor}"
    raise SystemExit(
        f"tokenbus: the embedded engine {cause}. Install tokenbus with Python 3.14 and its `engine` extra"
        ' (in a checkout: uv tool install --python 3.14 ".[engine]"),'
        " or use your own engine with --backend grpc://HOST:PORT."
    )


def _reduce_grpc_context_switches() -> None:
    """By default each token passes through three gRPC threads, and each wakeup preempts the previous thread."""
    os.environ.setdefault("GRPC_EXPERIMENTS", "-event_engine_client")
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 open files would limit the number of streams."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = hard_limit if hard_limit > 0 else _FALLBACK_MAX_OPEN_FILES
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def _load_engine(settings: Settings) -> RoleMain:
    require_engine_extra()
    from tokenbus.engine.server import serve

    async def run_engine(stop: asyncio.Future[float]) -> None:
        task = asyncio.create_task(
            serve(
                model=settings.model or DEFAULT_MODEL,
                host=settings.host,
                port=settings.port or DEFAULT_ENGINE_PORT,
                precision=settings.precision,
            )
        )
        stop.add_done_callback(lambda _: task.cancel())  # The engine does not drain.
        await task

    return run_engine


def _load_bus_role(role: str, settings: Settings, settings_changed: Signal[[Settings]]) -> RoleMain:
    from tokenbus.bus.node import Node

    if not (broker_url := settings.nats):
        raise SystemExit(f"tokenbus: {role} needs the broker's URL in --nats or TOKENBUS_NATS")
    if role == "ingress":
        check_exposure(settings)
        from tokenbus.ingress.server import serve
    else:
        from tokenbus.workers.runner import serve

    async def run_bus_role(stop: asyncio.Future[float]) -> None:
        node = Node(cast(ProcessRole, role), settings, settings_changed)
        await serve(node, settings, broker_url=broker_url, stop=stop)

    return run_bus_role


async def _run_until_signal(role_main: RoleMain, drain_timeout_s: float, reloader: ConfigReloader | None) -> None:
    """The first SIGTERM or SIGINT starts a drain. A second signal, or the drain's timeout, cancels the role."""
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[float] = loop.create_future()
    role_task = asyncio.create_task(role_main(stop))

    def handle_signal(timeout_s: float) -> None:
        is_draining = stop.done()
        if is_draining:
            role_task.cancel()
        else:
            stop.set_result(timeout_s)
            loop.call_later(timeout_s + INTERRUPT_GRACE_S, role_task.cancel)

    loop.add_signal_handler(signal.SIGINT, handle_signal, INTERRUPT_GRACE_S)
    loop.add_signal_handler(signal.SIGTERM, handle_signal, drain_timeout_s)
    if reloader:
        reload_task = asyncio.create_task(reloader.poll_forever())
        role_task.add_done_callback(lambda _: reload_task.cancel())
    if (progress_fd := get_progress_fd()) is not None:
        progress_task = asyncio.create_task(report_progress_forever(progress_fd))
        role_task.add_done_callback(lambda _: progress_task.cancel())
    with contextlib.suppress(asyncio.CancelledError):
        await role_task
