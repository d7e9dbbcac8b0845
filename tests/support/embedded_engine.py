"""Runs the embedded engine in a child process, and calls it with vLLM's published stubs."""

import os
import subprocess
import sys
from contextlib import contextmanager

import grpc
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto import vllm_engine_pb2_grpc as vllm_grpc

from tests.support.ports import find_free_port

# The script restores the default SIGINT handler, with which asyncio.run turns SIGINT into a cancellation.
ENGINE_SCRIPT = """
import asyncio, contextlib, signal, sys
from tokenbus.engine.server import serve
signal.signal(signal.SIGINT, signal.default_int_handler)
with contextlib.suppress(KeyboardInterrupt):
    asyncio.run(serve(sys.argv[1], "127.0.0.1", int(sys.argv[2]), sys.argv[3]))
"""


class EngineClient(vllm_grpc.VllmEngineStub):
    def __init__(self, channel: grpc.Channel, port: int) -> None:
        super().__init__(channel)
        self.channel = channel
        self.port = port

    def start_generation(self, prompt, request_id="", stream=True, **params):
        return self.Generate(
            vllm.GenerateRequest(
                request_id=request_id,
                tokenized=vllm.TokenizedInput(input_ids=prompt),
                sampling_params=vllm.SamplingParams(**{"temperature": 0, "max_tokens": 8} | params),
                stream=stream,
            )
        )

    def complete(self, prompt, **params) -> vllm.GenerateComplete:
        (response,) = self.start_generation(prompt, stream=False, **params)
        return response.complete


@contextmanager
def run_engine_process(model, port, precision="float32", stderr=None, **environment):
    command = [sys.executable, "-c", ENGINE_SCRIPT, str(model), str(port), precision]
    with subprocess.Popen(command, env=os.environ | environment, stderr=stderr, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_engine(model, precision="float32", **environment):
    """Run the engine on `model`, and yield a client once it is healthy."""
    port = find_free_port()
    fast_reconnect_options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
    with (
        run_engine_process(model, port, precision, **environment) as process,
        grpc.insecure_channel(f"127.0.0.1:{port}", fast_reconnect_options) as channel,
    ):
        client = EngineClient(channel, port)
        while client.HealthCheck.future(vllm.HealthCheckRequest(), wait_for_ready=True, timeout=0.5).exception():
            assert process.poll() is None, "the engine exited"
        yield client


def get_startup_error(model, port=None, **environment) -> str:
    """Assert that the engine fails to start on `model` without a traceback, and return its stderr."""
    with run_engine_process(model, port or find_free_port(), stderr=subprocess.PIPE, **environment) as process:
        message = process.communicate()[1]
    assert process.returncode == 1
    assert "Traceback" not in message
    return message
