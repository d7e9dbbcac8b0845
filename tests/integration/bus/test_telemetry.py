"""Metrics, traces and `tokenbus status`."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.api_variants import STREAMING
from tests.support.metrics import get_metric_samples
from tests.support.mock_vllm import MockVllmEngine
from tests.support.process import TOKENBUS_EXECUTABLE, Process, run_tokenbus
from tests.support.script import Fail, Latch
from tests.support.stack import ROLES, Stack
from tests.support.waiting import wait_until

MONITORING_DOC_PATH = Path(__file__).parents[3] / "docs/monitoring.md"


@pytest.fixture(scope="module")
def collector():
    """An OTLP receiver. Its `spans` attribute is a list of (service name, span) pairs."""

    class TraceExportHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            export_request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            for resource_spans in export_request.resource_spans:
                (service_name,) = [
                    attribute.value.string_value
                    for attribute in resource_spans.resource.attributes
                    if attribute.key == "service.name"
                ]
                server.spans += [(service_name, span) for scope in resource_spans.scope_spans for span in scope.spans]
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), TraceExportHandler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def shared_stack(small_model, collector, tmp_path_factory):
    env = {"TOKENBUS_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "OTEL_BSP_SCHEDULE_DELAY": "100"}
    with MockVllmEngine(small_model) as engine, Stack(tmp_path_factory.mktemp("stack"), engine, env=env) as stack:
        yield stack


def test_metrics_endpoint_reports_every_role_and_documented_metric(stack, client, engine):
    def sum_metric(name, **labels):
        return sum(sample.value for sample in get_metric_samples(stack, f"tokenbus_{name}", **labels))

    engine.cached_tokens = 3
    engine.set_response([Fail(grpc.StatusCode.INTERNAL, times=1), "One", " two"])
    response = STREAMING.send_prompt(client, engine.name)
    stack.http.get("/unknown-route")
    token_counts = [sum_metric("tokens_total", kind=token_type) for token_type in ("input", "cached", "output")]
    assert token_counts == [response.prompt_tokens, 3, response.completion_tokens]
    for name in ("recoveries_total", "first_token_seconds_count", "inter_token_seconds_count", "requests_total"):
        assert sum_metric(name) == 1, name
    assert {sample.labels["role"] for sample in get_metric_samples(stack, "process_open_fds")} == {*ROLES, "jobs"}
    exported_names = re.findall(r"# TYPE (tokenbus_\w+)", stack.http.get("/metrics").text)
    documented_names = re.findall(r"^\| `(tokenbus_\w+)`", MONITORING_DOC_PATH.read_text(), re.MULTILINE)
    assert {*exported_names, "tokenbus_tool_calls_total"} == set(documented_names)


def test_request_spans_form_one_trace_under_caller_span(stack, client, engine, collector):
    trace_id = "ab" * 16
    caller_span_id = "cd" * 8
    expected_span_count = 6  # One per role, plus preprocess and dispatch spans for the second attempt.
    engine.set_response([Fail(grpc.StatusCode.INTERNAL, times=1), "One"])
    client.responses.create(
        model=engine.name, input="Hi", extra_headers={"traceparent": f"00-{trace_id}-{caller_span_id}-01"}
    )

    def get_complete_trace():
        spans = [(service_name, span) for service_name, span in collector.spans if span.trace_id.hex() == trace_id]
        return spans if len(spans) == expected_span_count else None

    spans = wait_until(get_complete_trace, "the spans")
    assert {service_name for service_name, _ in spans} == {f"tokenbus-{role}" for role in ROLES}
    (root_span,) = [span for _, span in spans if span.parent_span_id.hex() == caller_span_id]
    assert all(span.parent_span_id == root_span.span_id for _, span in spans if span is not root_span)
    assert [(span.name, span.status.message) for _, span in spans if span.status.code] == [("dispatch", "engine_error")]


def test_status_command_shows_workers_load_and_batches(stack, client, engine, enter_context, tmp_path):
    engine.set_response(["One", Latch()])
    params = {"model": engine.name, "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]}
    batch = stack.anthropic.messages.batches.create(requests=[{"custom_id": "request-1", "params": params}])
    watch_process = enter_context(
        Process([TOKENBUS_EXECUTABLE, "status", "--watch", "--data-dir", stack.data_dir], tmp_path)
    )
    with STREAMING.send_request(client, engine.name):
        wait_until(lambda: re.search(f"{engine.url} +{engine.name} +1 +1 ", watch_process.log), "the load to be shown")
        status_output = run_tokenbus("status", "--data-dir", stack.data_dir).stdout
    assert all(re.search(rf"{role}-\w+ .* live", status_output) for role in [*ROLES, "jobs"])
    assert re.search(f"{batch.id} .* 0/1", status_output)
