"""The coordinator's metrics. Label values are served model names and error codes, never a client's text."""

from functools import cache

from prometheus_client import Counter, Gauge, Histogram

from tokenbus.schemas.stored.tokens import Usage

_LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_REQUESTS = Counter("tokenbus_requests", "Requests that have ended", ["model", "outcome"])
_TOKENS = Counter("tokenbus_tokens", "Tokens of finished requests; input includes cached", ["model", "kind"])
_FIRST_TOKEN = Histogram(
    "tokenbus_first_token_seconds", "Time to a stream's first token", ["model"], buckets=_LATENCY_BUCKETS_S
)
_INTER_TOKEN = Histogram(
    "tokenbus_inter_token_seconds", "A stream's mean time between tokens", ["model"], buckets=_LATENCY_BUCKETS_S
)
RECOVERIES = Counter("tokenbus_recoveries", "Retries after a fault", ["cause"])
IN_FLIGHT = Gauge("tokenbus_requests_in_flight", "Requests that are running or waiting for an engine")


class ModelMetrics:
    """One model's labelled metrics. They are cached because a label lookup costs more than an increment."""

    def __init__(self, model: str) -> None:
        self.first_token_seconds = _FIRST_TOKEN.labels(model)
        self.inter_token_seconds = _INTER_TOKEN.labels(model)
        self.get_request_counter = cache(lambda outcome: _REQUESTS.labels(model, outcome))
        self._token_counters = [_TOKENS.labels(model, kind) for kind in ("input", "cached", "output")]

    def record_success(self, usage: Usage) -> None:
        self.get_request_counter("ok").inc()
        token_counts = (usage.input_tokens, usage.cached_tokens, usage.output_tokens)
        for counter, token_count in zip(self._token_counters, token_counts, strict=True):
            if token_count:
                counter.inc(token_count)


get_model_metrics = cache(ModelMetrics)
