"""A mock engine that serves vLLM's gRPC protocol, for tests and benchmarks.

It uses asyncio, so thousands of streams are cheap. As a context manager, it runs on a background thread of the
calling process. `serve_forever` runs it on the caller's event loop, for an engine that has its own process.
"""

import asyncio
import functools
import hashlib
import json
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Self

import grpc
import uvloop
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import vllm_engine_pb2_grpc as rpc

from tests.support.model import ModelFixture
from tests.support.ports import find_free_port
from tests.support.recorded_request import LATCH_POLL_INTERVAL_S, ChunkDelayHook, RecordedRequest
from tests.support.script import Script, ScriptSource
from tests.support.waiting import DEFAULT_TIMEOUT_S, wait_until
from tokenbus.workers.dispatch.client import PROBE_ID_PREFIX

DEFAULT_MODEL_NAME = "acme/scripted"
DEFAULT_OUTPUT = "Hello there."
ARCHIVE_CHUNK_BYTES = 256 * 1024
IDLE_TIMEOUT_S = 10
SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # With the defaults, gRPC cancels calls when thousands arrive at once.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]


def compute_embedding(token_ids: Sequence[int]) -> list[float]:
    """Return the mock embedding of `token_ids`, from which a test can identify the input."""
    return [len(token_ids), token_ids[0], token_ids[-1], -0.25]


@functools.cache
def _get_background_loop() -> asyncio.AbstractEventLoop:
    """Return the loop that all engines of this process share, since grpc.aio has one poller per process."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mock-vllm", daemon=True).start()
    return loop


class MockVllmEngine(rpc.VllmEngineServicer):
    """Generates the output given to `set_response`, and records each request in `requests`.

    `assign_script` replaces `set_response`: it sets a new request's `script`, and may set `resumed_token_count`.
    `delay_chunk` paces the output. With `is_load_test`, requests are neither validated nor recorded.
    `sampling` is the model's default sampling parameters. `accepts_media` reports a multimodal processor.
    """

    def __init__(
        self,
        model: ModelFixture,
        *,
        name: str = DEFAULT_MODEL_NAME,
        context_length: int = 1_000_000,
        sampling: Mapping[str, float] | None = None,
        supports_vision: bool = False,
        accepts_media: bool = False,
        host: str = "127.0.0.1",
        port: int | None = None,
        credentials: grpc.ServerCredentials | None = None,
        server_options: Sequence[tuple[str, int]] = (),
        assign_script: Callable[[RecordedRequest], None] | None = None,
        delay_chunk: ChunkDelayHook | None = None,
        is_load_test: bool = False,
    ) -> None:
        self.model = model
        self.name = name
        self.context_length = context_length
        self.sampling = sampling
        self.supports_vision = supports_vision
        self.accepts_media = accepts_media
        self.host = host
        self.port = port or find_free_port()
        self.url = f"grpc://{host}:{self.port}"
        self.requests: list[RecordedRequest] = []
        self._credentials = credentials
        self._server_options = [*SERVER_OPTIONS, *server_options]
        self._assign_script = assign_script or self._assign_configured_script
        self._delay_chunk = delay_chunk
        self._is_load_test = is_load_test
        self._active_requests: set[RecordedRequest] = set()
        self._server: grpc.aio.Server | None = None
        self.reset()

    def reset(self) -> None:
        """Abort the running requests, clear the recorded ones and restore the default output."""
        for request in self.running_requests:
            request.abort()
        self.requests = []
        self.cached_tokens = 0
        self.probe_count = 0
        self.stalled_call_count = 0
        self.is_stalled = False  # If set, health checks pass, but no new request or probe is answered.
        self._scripts = {"": Script(self.model, DEFAULT_OUTPUT)}

    def set_response(self, source: ScriptSource, *, prompt_contains: str = "") -> None:
        """Generate `source` for prompts that contain `prompt_contains`. The default matches all other prompts."""
        self._scripts = {**self._scripts, prompt_contains: Script(self.model, source)}

    @property
    def last_request(self) -> RecordedRequest:
        return self.requests[-1]

    @property
    def running_requests(self) -> list[RecordedRequest]:
        return [request for request in self.requests if request.is_running]

    def wait_until_running(self, count: int = 1) -> None:
        wait_until(lambda: len(self.running_requests) >= count, f"the engine to run {count} requests")

    def wait_until_idle(self) -> None:
        wait_until(lambda: not self.running_requests, "the engine to be idle", timeout_s=IDLE_TIMEOUT_S)

    def start(self) -> None:
        asyncio.run_coroutine_threadsafe(self._start_server(), _get_background_loop()).result(DEFAULT_TIMEOUT_S)

    def stop(self) -> None:
        """Drop every call and connection at once. `start` serves again on the same port."""
        if self._server:
            shutdown = self._server.stop(grace=None)
            asyncio.run_coroutine_threadsafe(shutdown, _get_background_loop()).result(DEFAULT_TIMEOUT_S)
            self._server = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop()

    async def serve_forever(self) -> None:
        await self._start_server()
        await self._server.wait_for_termination()

    async def _start_server(self) -> None:
        self._server = grpc.aio.server(options=self._server_options)
        rpc.add_VllmEngineServicer_to_server(self, self._server)
        address = f"{self.host}:{self.port}"
        if self._credentials:
            self._server.add_secure_port(address, self._credentials)
        else:
            self._server.add_insecure_port(address)
        await self._server.start()

    def _assign_configured_script(self, request: RecordedRequest) -> None:
        """Resume the script of an earlier request that `request` continues, or else select one by its prompt."""
        for earlier_request in reversed(self.requests):
            if position := earlier_request.get_resume_position(request.message):
                request.script = earlier_request.script
                request.resumed_token_count = position
                return
        scripts = self._scripts
        prompt = request.prompt if len(scripts) > 1 else ""
        request.script = next(scripts[pattern] for pattern in reversed(scripts) if pattern in prompt)

    def _get_validation_error(self, message: pb.GenerateRequest) -> str | None:
        """Return the error message with which vLLM would reject `message`, if any."""
        token_ids = message.tokenized.input_ids
        sampling = message.sampling_params
        if not token_ids:
            return "The prompt cannot be empty"
        if len(token_ids) >= self.context_length:
            return (
                f"The prompt (length {len(token_ids)}) is longer than the maximum model length of {self.context_length}"
            )
        if max(token_ids) >= self.model.tokenizer.get_vocab_size():
            return f"Token id {max(token_ids)} is out of vocabulary"
        if sampling.HasField("max_tokens") and not sampling.max_tokens:
            return "max_tokens must be at least 1, got 0"
        return None

    async def Generate(self, message: pb.GenerateRequest, context: grpc.aio.ServicerContext) -> None:
        if self.is_stalled:
            self.stalled_call_count += 1
        while self.is_stalled:  # noqa: ASYNC110
            await asyncio.sleep(LATCH_POLL_INTERVAL_S)
        if message.request_id.startswith(PROBE_ID_PREFIX):
            self.probe_count += 1
            await context.write(pb.GenerateResponse(complete={"output_ids": [1], "finish_reason": "length"}))
            return
        if not self._is_load_test and (error := self._get_validation_error(message)):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, error)
        request = RecordedRequest(message, self.model, self.context_length, self.cached_tokens)
        self._assign_script(request)
        if not self._is_load_test:
            self.requests.append(request)
        self._active_requests.add(request)
        try:
            await request.run_script(context, self._delay_chunk)
        finally:
            self._active_requests.remove(request)

    async def Embed(self, message: pb.EmbedRequest, context: object) -> pb.EmbedResponse:
        token_ids = message.tokenized.input_ids
        embedding = compute_embedding(token_ids)
        return pb.EmbedResponse(embedding=embedding, prompt_tokens=len(token_ids), embedding_dim=len(embedding))

    async def Abort(self, message: pb.AbortRequest, context: object) -> pb.AbortResponse:
        request_ids = set(message.request_ids)
        for request in self._active_requests:
            if request.request_id in request_ids:
                request.abort()
        return pb.AbortResponse()

    async def HealthCheck(self, message: object, context: object) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(healthy=True)

    async def GetServerInfo(self, message: object, context: object) -> pb.GetServerInfoResponse:
        return pb.GetServerInfoResponse(
            server_type="vllm-grpc",
            data_parallel_size=1,
            active_requests=len(self._active_requests),
            mm_processor="inprocess" if self.accepts_media else "",
        )

    async def GetModelInfo(self, message: object, context: object) -> pb.GetModelInfoResponse:
        return pb.GetModelInfoResponse(
            model_path=str(self.model.directory),
            tokenizer_path=str(self.model.directory),
            served_model_name=self.name,
            is_generation=True,
            supports_vision=self.supports_vision,
            max_context_length=self.context_length,
            max_req_input_len=self.context_length,
            vocab_size=self.model.tokenizer.get_vocab_size(),
            eos_token_ids=[self.model.eos_id],
            default_sampling_params_json=json.dumps(self.sampling) if self.sampling else "",
        )

    async def GetTokenizer(self, message: object, context: object) -> AsyncIterator[common_pb2.GetTokenizerChunk]:
        archive = self.model.archive
        for start in range(0, len(archive), ARCHIVE_CHUNK_BYTES):
            end = start + ARCHIVE_CHUNK_BYTES
            digest = hashlib.sha256(archive).hexdigest() if end >= len(archive) else ""
            yield common_pb2.GetTokenizerChunk(data=archive[start:end], sha256=digest)

    # Only SMG, the gateway that `bench/compare` compares with, calls the two methods below.
    async def GetLoads(self, message: object, context: object) -> pb.GetLoadsResponse:
        request_count = len(self._active_requests)
        load = pb.SchedulerLoad(num_running_reqs=request_count, num_total_reqs=request_count)
        return pb.GetLoadsResponse(dp_rank_count=1, loads=[load])

    async def SubscribeKvEvents(self, message: object, context: grpc.aio.ServicerContext) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "KV cache events are not enabled")
