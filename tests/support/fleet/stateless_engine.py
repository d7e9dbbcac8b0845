"""A mock engine whose output depends only on the request, so a generation can resume after the engine is killed.

Usage: python -m tests.support.fleet.stateless_engine MODEL_DIRECTORY PORT TOKEN_INTERVAL_S
"""

import asyncio
import json
import sys
from collections.abc import Callable
from pathlib import Path

import grpc
import uvloop
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import vllm_engine_pb2_grpc as rpc

from tests.support.mock_vllm import MockVllmEngine
from tests.support.model import ModelFixture
from tests.support.model_output import format_tool_call
from tests.support.recorded_request import RecordedRequest
from tests.support.script import Script
from tests.support.waiting import DEFAULT_TIMEOUT_S

REASONING = "Owls 🦉 hunt by night, so look there."
CONTENT = " ".join(f"w{index} é" for index in range(8))
STOP_STRING = "#END#"
ARGUMENTS = {"path": "src/app/main.py"}

# A request selects its output by its temperature, which does not change when the request is resumed.
TEXT_TEMPERATURE = 0.25
TOOL_CALL_TEMPERATURE = 0.5
JSON_TEMPERATURE = 0.75
_REASONING_BLOCK = f"<think>\n{REASONING}\n</think>\n\n"
_OUTPUTS = {
    # The long suffix keeps the request running unless the gateway aborts it at the stop string.
    TEXT_TEMPERATURE: _REASONING_BLOCK + CONTENT + STOP_STRING + " and on" * 500,
    TOOL_CALL_TEMPERATURE: _REASONING_BLOCK + format_tool_call("read", **ARGUMENTS),
    JSON_TEMPERATURE: _REASONING_BLOCK + json.dumps(ARGUMENTS),
}


def create_stateless_engine(
    model: ModelFixture,
    token_interval_s: float,
    *,
    on_prompt: Callable[[list[int]], None] | None = None,
    port: int | None = None,
) -> MockVllmEngine:
    """Return an engine that sends a token every `token_interval_s`, and passes each prompt to `on_prompt`."""
    scripts = {temperature: Script(model, output) for temperature, output in _OUTPUTS.items()}
    turn_start_id = model.get_token_id("<|im_start|>")
    generation_prompt_length = len(model.encode("<|im_start|>assistant\n"))

    def assign_script(request: RecordedRequest) -> None:
        if on_prompt:
            on_prompt(request.prompt_ids)
        # A resumed prompt ends with the earlier output, after the header of the assistant turn.
        last_turn_length = request.prompt_ids[::-1].index(turn_start_id) + 1
        request.script = scripts[request.sampling.temperature]
        request.resumed_token_count = last_turn_length - generation_prompt_length

    return MockVllmEngine(
        model,
        port=port,
        assign_script=assign_script,
        delay_chunk=lambda request: asyncio.sleep(token_interval_s),
        is_load_test=True,
    )


def count_active_requests(engine_url: str) -> int:
    with grpc.insecure_channel(engine_url.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)]) as channel:
        stub = rpc.VllmEngineStub(channel)
        info = stub.GetServerInfo(pb.GetServerInfoRequest(), timeout=DEFAULT_TIMEOUT_S, wait_for_ready=True)
        return info.active_requests


def main() -> None:
    model_directory, port, token_interval_s = sys.argv[1:]
    engine = create_stateless_engine(ModelFixture(Path(model_directory)), float(token_interval_s), port=int(port))
    uvloop.run(engine.serve_forever())


if __name__ == "__main__":
    main()
