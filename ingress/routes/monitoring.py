"""Liveness and readiness probes, and Prometheus metrics."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from tokenbus.bus.node import Node
from tokenbus.coordinator.router import WorkerRouter
from tokenbus.ingress.http_responses import make_json_response
from tokenbus.schemas.errors import make_unavailable_error
from tokenbus.storage.health import StorageProbe


def create_monitoring_router(node: Node, worker_router: WorkerRouter) -> APIRouter:
    router = APIRouter()
    storage_probe = StorageProbe(node.connection)

    @router.get("/health/live")
    async def check_liveness() -> Response:
        return make_json_response({"status": "live"})

    @router.get("/health/ready")
    async def check_readiness() -> Response:
        """Return 503 unless at least one model can serve requests, and the store accepts writes."""
        if not worker_router.ready_workers:
            raise make_unavailable_error(worker_router.get_unavailable_reason())
        await storage_probe.check_writable()
        return make_json_response({"status": "ready"})

    @router.get("/metrics")
    async def get_metrics() -> Response:
        """Return the metrics of every process in the cluster."""
        return Response(await node.telemetry.scrape_metrics(node.membership.members), media_type=CONTENT_TYPE_LATEST)

    return router
