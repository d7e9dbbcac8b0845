"""Creates and connects the components that ingress and jobs processes share."""

from typing import NamedTuple

from tokenbus.bus.node import Node
from tokenbus.coordinator.coordinator import Coordinator
from tokenbus.schemas.settings import Settings
from tokenbus.service.background import BackgroundService
from tokenbus.service.mcp_call_guard import McpCallGuard
from tokenbus.service.requests import RequestService
from tokenbus.storage.stores import Stores


class Components(NamedTuple):
    """Only a role's startup code holds this. It passes each route or runner the components that it uses."""

    stores: Stores
    coordinator: Coordinator
    background: BackgroundService
    requests: RequestService


def create_components(node: Node, settings: Settings) -> Components:
    stores = Stores(node.connection, settings.retention_s)
    coordinator = Coordinator(node, settings, get_retention_s=lambda: stores.responses.retention_s)
    background = BackgroundService(node.connection, stores)
    mcp_guard = McpCallGuard(node.connection, stores.responses)
    requests = RequestService(coordinator, stores, background=background, mcp_guard=mcp_guard)
    return Components(stores=stores, coordinator=coordinator, background=background, requests=requests)
