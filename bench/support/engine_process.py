"""Runs the mock vLLM engine in a child process, with a concurrency limit and a simulated prefix cache."""

import asyncio
import multiprocessing
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc
import uvloop
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from tests.support.mock_vllm import DEFAULT_MODEL_NAME, DEFAULT_OUTPUT, MockVllmEngine
from tests.support.model import ModelFixture
from tests.support.ports import find_free_port
from tests.support.prefix_cache import PrefixCache
from tests.support.recorded_request import RecordedRequest
from tests.support.script import Script

_SPAWN_CONTEXT = multiprocessing.get_context("spawn")


@dataclass
class MockEngineProcess:
    """Generates `output` for every request. Requests beyond `max_concurrency` wait in a queue."""

    model_directory: Path
    output: str = DEFAULT_OUTPUT
    first_token_delay_s: float = 0
    token_interval_s: float = 0
    max_concurrency: int = 100_000
    cache_tokens: int = 0
    name: str = DEFAULT_MODEL_NAME
    port: int = field(default_factory=find_free_port)

    def __post_init__(self) -> None:
        self.url = f"grpc://127.0.0.1:{self.port}"
        # Counters in shared memory, which the child updates.
        self.computed_tokens = _SPAWN_CONTEXT.RawValue("q")
        self.busy_s = _SPAWN_CONTEXT.RawValue("d")

    def __enter__(self) -> Self:
        # `start` pickles `self`, so the process object becomes an attribute only afterwards.
        process = _SPAWN_CONTEXT.Process(target=self._run_engine, daemon=True)
        process.start()
        self._process = process
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._process.kill()
        self._process.join()

    def _run_engine(self) -> None:
        uvloop.run(_MeteredEngine(self).serve_forever())


class _MeteredEngine(MockVllmEngine):
    def __init__(self, config: MockEngineProcess) -> None:
        super().__init__(
            ModelFixture(config.model_directory),
            name=config.name,
            port=config.port,
            assign_script=self._assign_fixed_script,
            delay_chunk=self._get_token_delay,
            is_load_test=True,
        )
        self._config = config
        self._script = Script(self.model, config.output)
        self._semaphore = asyncio.Semaphore(config.max_concurrency)
        self._prefix_cache = PrefixCache(config.cache_tokens)

    def _assign_fixed_script(self, request: RecordedRequest) -> None:
        if self._config.cache_tokens:
            self._config.computed_tokens.value += self._prefix_cache.insert_prompt(request.prompt_ids)
        request.script = self._script

    def _get_token_delay(self, request: RecordedRequest) -> Awaitable[object] | None:
        delay_s = self._config.token_interval_s if request.output_ids else self._config.first_token_delay_s
        return asyncio.sleep(delay_s) if delay_s else None

    async def Generate(self, message: pb.GenerateRequest, context: grpc.aio.ServicerContext) -> None:
        async with self._semaphore:
            start_time = time.monotonic()
            await super().Generate(message, context)
            self._config.busy_s.value += time.monotonic() - start_time
