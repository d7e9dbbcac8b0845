"""Runs one worker role on the bus."""

import asyncio
from importlib import import_module
from typing import Protocol

from tokenbus.bus.node import Node
from tokenbus.schemas.bus_messages import BusMessage
from tokenbus.schemas.settings import Settings


class Worker(Protocol):
    """Implemented for each role by the class `<Role>Worker` in `workers/<role>/worker.py`."""

    def __init__(self, node: Node, settings: Settings) -> None: ...

    @property
    def is_idle(self) -> bool:
        """Whether the process can exit without interrupting work."""

    def handle_message(self, message: BusMessage) -> None: ...


async def serve(node: Node, settings: Settings, broker_url: str, stop: asyncio.Future[float]) -> None:
    """Run the role of `node` until `stop` has a result, and then drain for at most that many seconds."""
    role = node.connection.role
    # Imported by name, so that each role loads only its own libraries.
    worker_class: type[Worker] = getattr(import_module(f"tokenbus.workers.{role}.worker"), f"{role.capitalize()}Worker")
    worker = worker_class(node, settings)
    async with node.join_cluster(broker_url, worker.handle_message):
        await node.drain(await node.run_until(stop), lambda: worker.is_idle)
