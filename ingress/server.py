"""The ingress role: an HTTP server in front of a coordinator."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from tokenbus.bus.node import Node
from tokenbus.coordinator.memory_budget import MemoryBudget
from tokenbus.ingress.app import create_app
from tokenbus.ingress.http_protocol import HEAD_BUDGET_BYTES, LimitedHttpProtocol
from tokenbus.ingress.request_body import MAX_BODY_BYTES
from tokenbus.ingress.websocket_protocol import LimitedWebSocketProtocol
from tokenbus.schemas.settings import Settings
from tokenbus.service.components import create_components
from tokenbus.storage.sweeper import Sweeper

SHUTDOWN_FLUSH_TIMEOUT_S = 1  # For sending the errors of aborted requests.
# Longer than the idle timeouts of clients and load balancers, so that a connection never closes as they reuse it.
KEEP_ALIVE_TIMEOUT_S = 620
TIMER_INTERVAL_S = 1


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Settings, budget: MemoryBudget) -> None:
        super().__init__(_create_config(app, settings, budget))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # cli/roles.py handles signals, in the same way for every role.

    def advance_timers(self, elapsed_s: float = TIMER_INTERVAL_S) -> None:
        """Enforce the timeouts of all connections. One periodic pass costs less than a timer for each request."""
        for connection in list(self.server_state.connections):
            if isinstance(connection, LimitedHttpProtocol | LimitedWebSocketProtocol):
                connection.advance_timers(elapsed_s)


def _create_config(app: ASGIApp, settings: Settings, budget: MemoryBudget) -> uvicorn.Config:
    head_budget = MemoryBudget(per_stream_bytes=0, total_bytes=HEAD_BUDGET_BYTES)
    return uvicorn.Config(
        app,
        host=settings.host,
        port=settings.http_port,
        http=cast(type[asyncio.Protocol], partial(LimitedHttpProtocol, budget=budget, head_budget=head_budget)),
        ws=cast(type[asyncio.Protocol], partial(LimitedWebSocketProtocol, budget=budget)),
        ws_max_size=MAX_BODY_BYTES,
        ws_per_message_deflate=False,
        backlog=4096,
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_TIMEOUT_S,
    )


async def serve(node: Node, settings: Settings, broker_url: str, stop: asyncio.Future[float]) -> None:
    """Serve until `stop` has a result, and then drain for at most that many seconds."""
    components = create_components(node, settings)
    server = HttpServer(create_app(node, components, settings), settings, components.coordinator.budget)
    node.connection.schedule_periodic(TIMER_INTERVAL_S, server.advance_timers)
    async with node.join_cluster(broker_url, components.coordinator.handle_message):
        await components.stores.responses.ensure_buckets()
        node.connection.start_task(Sweeper(node, components.stores).run())
        server_task = node.connection.start_task(server.serve())
        try:
            drain_timeout_s = await node.run_until(stop)
            server.should_exit = True  # It stops listening, and returns once its connections have closed.
            await node.drain(drain_timeout_s, server_task.done)
        finally:
            server.should_exit = True
            components.coordinator.abort_all()
            components.background.abort_streams()
            await asyncio.wait([server_task], timeout=SHUTDOWN_FLUSH_TIMEOUT_S)
