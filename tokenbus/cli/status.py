"""`tokenbus status`: prints the cluster's processes, engines and unfinished batches."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Sequence

from tokenbus.bus.membership import HEARTBEAT_INTERVAL_S
from tokenbus.bus.node import Node
from tokenbus.cli.broker import read_running_broker_url
from tokenbus.coordinator.batch_status import get_waiting_reason
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.membership import EngineLoad, Heartbeat
from tokenbus.schemas.settings import Settings
from tokenbus.storage.batches import BatchStore
from tokenbus.storage.files import FileStore
from tokenbus.storage.job_queue import JobQueue

CONNECT_TIMEOUT_S = 3
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def show_status(settings: Settings, *, watch: bool, local_only: bool) -> None:
    """`watch` refreshes the output until interrupted. `local_only` shows only this host's processes, and no batches."""
    try:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(_print_status(settings, watch, local_only))
    except TimeoutError:
        raise SystemExit("tokenbus: the broker does not answer. Is tokenbus running?") from None
    except (ApiError, ConnectionError) as error:
        raise SystemExit(f"tokenbus: {error}") from None


async def _print_status(settings: Settings, watch: bool, local_only: bool) -> None:
    node = Node("observer", settings)
    broker_url = settings.nats or read_running_broker_url(settings)
    batch_store = BatchStore(FileStore(node.connection), JobQueue(node.connection))
    async with asyncio.timeout(CONNECT_TIMEOUT_S) as deadline, node.join_cluster(broker_url, lambda _: None):
        deadline.reschedule(None)  # The timeout applies only to connecting.
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            members = [
                member
                for _, member in sorted(node.membership.members.items())
                if member.role != "observer" and (not local_only or member.host == socket.gethostname())
            ]
            if not (members or watch):
                host_qualifier = " of this host" if local_only else ""
                raise SystemExit(f"tokenbus: the broker answers, but no process{host_qualifier} is connected to it.")
            sections = [_format_processes(members), _format_engines(members)]
            sections += [reason for member in members for reason in member.unavailable_reasons]
            if not local_only:
                sections.append(await _format_batches(batch_store, members))
            prefix = _CLEAR_SCREEN if watch and sys.stdout.isatty() else ""
            print(prefix + "\n\n".join(filter(None, sections)), flush=True)
            if not watch:
                return
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)


def _format_processes(members: list[Heartbeat]) -> str:
    rows = [
        (
            member.name,
            member.host,
            "draining" if member.is_draining else "live",
            ", ".join(model.name for model in member.models),
        )
        for member in members
    ]
    return _format_table(("PROCESS", "HOST", "STATE", "MODELS"), rows)


def _format_engines(members: list[Heartbeat]) -> str:
    """Return one row per engine, with request counts summed over all dispatch workers."""
    loads_by_url: dict[str, list[EngineLoad]] = {}
    for member in members:
        for url, load in member.engines.items():
            loads_by_url.setdefault(url, []).append(load)
    rows = []
    for url, loads in sorted(loads_by_url.items()):
        interactive_count = sum(load.interactive_count for load in loads)
        batch_count = sum(load.batch_count for load in loads)
        rows.append((url, loads[0].model, interactive_count, batch_count, loads[0].capacity))
    return _format_table(("ENGINE", "MODEL", "INTERACTIVE", "BATCH", "CAPACITY"), rows)


async def _format_batches(store: BatchStore, members: list[Heartbeat]) -> str:
    rows = []
    async for tenant, batch in store.list_unfinished():
        result_counts = (await store.load_counts(tenant, batch)).result_counts
        progress = f"{sum(result_counts.values())}/{batch.line_count}"
        waiting_reason = get_waiting_reason(batch, members) or ""
        rows.append((batch.id, tenant, batch.status, progress, result_counts.get("errored", 0), waiting_reason))
    return _format_table(("BATCH", "TENANT", "STATUS", "DONE", "FAILED", "WAITING"), rows)


def _format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return ""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)
