"""A process's metrics and spans. Metrics are collected over the bus, so one scrape of any ingress covers the fleet."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

import msgspec
from nats.aio.msg import Msg
from prometheus_client import REGISTRY, Metric, disable_created_metrics, generate_latest

from tokenbus.bus import subjects
from tokenbus.bus.connection import BROKER_ERRORS, Connection
from tokenbus.bus.signal import Signal
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.settings import Settings

SCRAPE_TIMEOUT_S = 1.5
_GAUGE_UPDATE_TIMEOUT_S = SCRAPE_TIMEOUT_S / 3

# A metric's name, help and type, and each sample's name, labels and value.
type _MetricFamily = tuple[str, str, str, list[tuple[str, dict[str, str], float]]]

disable_created_metrics()  # type: ignore[no-untyped-call]


class Span(Protocol):
    traceparent: str | None

    def end(self, error_code: str | None = None) -> None: ...


class _NoOpSpan:
    traceparent: str | None = None

    def end(self, error_code: str | None = None) -> None:
        pass


_NO_OP_SPAN = _NoOpSpan()


class Telemetry:
    def __init__(self, connection: Connection, settings: Settings) -> None:
        self.scrape_starting = Signal[[], Awaitable[None]]()  # Listeners update their gauges.
        self.start_span: Callable[[str, str | None, str], Span] = lambda name, traceparent, request_id: _NO_OP_SPAN
        self._connection = connection
        if settings.otlp_endpoint:
            try:
                from tokenbus.bus.tracing import Tracer
            except ImportError:
                raise SystemExit("tokenbus: --otlp-endpoint needs tokenbus with its `tracing` extra.") from None
            self.start_span = Tracer(settings.otlp_endpoint, connection.role, connection.name).start_span

    async def open(self) -> None:
        await self._connection.nats.subscribe(subjects.make_metrics_subject(self._connection.name), cb=self._on_scrape)

    async def scrape_metrics(self, member_names: Iterable[str]) -> bytes:
        """Return the metrics of this process and `member_names` in Prometheus text format, omitting any that fail."""
        metrics_by_name: dict[str, Metric] = {}

        async def scrape_member(member_name: str) -> None:
            with contextlib.suppress(*BROKER_ERRORS):
                subject = subjects.make_metrics_subject(member_name)
                response = await self._connection.nats.request(subject, b"", SCRAPE_TIMEOUT_S)
                process_labels = {"role": member_name.rpartition("-")[0], "process": member_name}
                families = msgspec.msgpack.decode(response.data, type=list[_MetricFamily])
                for name, description, metric_type, samples in families:
                    metric = metrics_by_name.setdefault(name, Metric(name, description, metric_type))
                    for sample_name, labels, value in samples:
                        metric.add_sample(sample_name, labels | process_labels, value)

        await asyncio.gather(*map(scrape_member, [self._connection.name, *member_names]))
        return generate_latest(_StaticCollector(metrics_by_name.values()))

    async def _on_scrape(self, request: Msg) -> None:
        for gauge_update in self.scrape_starting.emit():
            with contextlib.suppress(ApiError, *BROKER_ERRORS):
                await asyncio.wait_for(gauge_update, _GAUGE_UPDATE_TIMEOUT_S)
        families = [
            (
                metric.name,
                metric.documentation,
                metric.type,
                [(sample.name, sample.labels, sample.value) for sample in metric.samples],
            )
            for metric in REGISTRY.collect()
            if not metric.name.startswith("python_")
        ]
        await self._connection.publish(request.reply, msgspec.msgpack.encode(families))


class _StaticCollector:
    """A Prometheus collector that returns a fixed set of metrics."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics
