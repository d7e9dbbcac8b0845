"""Keeps the set of engines in sync with the configured backends and their DNS records."""

import asyncio
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

from tokenbus.bus.connection import Connection
from tokenbus.schemas.settings import Settings
from tokenbus.workers.dispatch.client import open_channel
from tokenbus.workers.dispatch.engine import EngineEndpoint
from tokenbus.workers.dispatch.tokenizer_files import TokenizerSource

REFRESH_INTERVAL_S = 2


async def resolve_addresses(backend: str) -> list[str]:
    """Return one engine URL for each IP address of the host in `backend`."""
    url = urlsplit(backend)
    records = await asyncio.get_running_loop().getaddrinfo(url.hostname, url.port, type=socket.SOCK_STREAM)
    # Use IPv6 only if there is no IPv4 address, so that a dual-stack host counts as one engine.
    hosts = [address[0] for family, *_, address in records if family == socket.AF_INET]
    if not hosts:
        hosts = [f"[{address[0]}]" for *_, address in records]
    return [f"{url.scheme}://{host}:{url.port}" for host in hosts]


class EnginePool:
    def __init__(
        self, connection: Connection, settings: Settings, on_change: Callable[[EngineEndpoint | None], None]
    ) -> None:
        """`on_change` receives the engine whose state changed, or None if the set of engines changed."""
        self.engines: dict[str, EngineEndpoint] = {}
        self.unresolved_backends: list[str] = []
        self._connection = connection
        self._settings = settings
        self._on_change = on_change
        self._tokenizer_source = TokenizerSource(settings)
        self._urls_by_backend: dict[str, list[str]] = {}
        self._health_tasks: dict[str, asyncio.Task[None]] = {}

    def apply_settings(self, settings: Settings) -> None:
        """The next refresh connects to the backends of `settings`."""
        self._settings = settings

    async def refresh_forever(self) -> None:
        while True:
            await self.refresh_engines()
            await asyncio.sleep(REFRESH_INTERVAL_S)

    async def refresh_engines(self) -> None:
        backends = self._settings.backend
        results = await asyncio.gather(*map(resolve_addresses, backends), return_exceptions=True)
        # A host name that fails to resolve keeps its previous engines, which may still be healthy.
        self._urls_by_backend = {
            backend: self._urls_by_backend.get(backend, []) if isinstance(result, BaseException) else result
            for backend, result in zip(backends, results, strict=True)
        }
        authorities_by_url = {
            url: urlsplit(backend).netloc for backend, urls in self._urls_by_backend.items() for url in urls
        }
        unresolved_backends = [backend for backend, urls in self._urls_by_backend.items() if not urls]
        has_changed = (
            unresolved_backends != self.unresolved_backends or authorities_by_url.keys() != self.engines.keys()
        )
        self.unresolved_backends = unresolved_backends
        for url in authorities_by_url.keys() - self.engines.keys():
            channel = open_channel(url, authorities_by_url[url], self._settings)
            self.engines[url] = EngineEndpoint(
                url,
                channel=channel,
                connection=self._connection,
                tokenizer_source=self._tokenizer_source,
                on_change=self._on_change,
            )
            self._health_tasks[url] = self._connection.start_task(self.engines[url].monitor_health())
        for url in self.engines.keys() - authorities_by_url.keys():
            self._connection.start_task(_close_when_idle(self.engines.pop(url), self._health_tasks.pop(url)))
        if has_changed:
            self._on_change(None)


async def _close_when_idle(engine: EngineEndpoint, health_task: asyncio.Task[None]) -> None:
    """Close the channel of a removed `engine` after its running requests finish."""
    while True:
        await asyncio.sleep(REFRESH_INTERVAL_S)
        if not engine.running_count:
            break
    health_task.cancel()
    await engine.close()
