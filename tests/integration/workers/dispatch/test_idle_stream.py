"""A stream whose engine sends no tokens for a long time."""

from tests.support.api_variants import RESPONSES_PATH, ApiVariant
from tests.support.mock_vllm import MockVllmEngine
from tests.support.script import Latch
from tests.support.stack import Stack

# The server closes the connection at the second early ping, sooner than grpcio's defaults would.
STRICT_PING_OPTIONS = [("grpc.http2.max_ping_strikes", 1), ("grpc.http2.min_ping_interval_without_data_ms", 3_600_000)]


def test_stream_opens_and_completes_when_engine_is_idle(enter_context, model, tmp_path):
    engine = enter_context(MockVllmEngine(model, server_options=STRICT_PING_OPTIONS))
    stack = enter_context(Stack(tmp_path, engine))
    api_variant = ApiVariant(RESPONSES_PATH, stream=True)
    latch = Latch()
    engine.set_response([latch, "Delayed output."])

    stream = api_variant.send_request(stack.client, engine.name)  # Returns when the ingress sends the response headers.
    assert engine.last_request.output_ids == []
    latch.release()

    assert api_variant.normalize_response(list(stream)).content == "Delayed output."
    assert len(engine.requests) == 1, "The gRPC call was dropped and retried."
