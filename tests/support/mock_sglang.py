"""A mock engine that serves SGLang's gRPC protocol from threads of the test process."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import grpc

from tests.support.model import ModelFixture
from tests.support.ports import find_free_port
from tokenbus.protos import sglang_pb2 as pb
from tokenbus.protos.sglang_service import METHODS, SERVICE

CONTEXT_LENGTH = 4096
RESERVED_TOKENS = 4
CACHED_TOKENS = 3
DEFAULT_MAX_NEW_TOKENS = 128
ERROR_DELAY_S = 0.3  # Lets the tokens before an injected error reach the client.


def get_prompt_ids(request: pb.GenerateRequest) -> list[int]:
    return list(pb.TokenIds.FromString(request.input_ids.one.SerializeToString()).ids)


class MockSglangEngine:
    def __init__(self, model: ModelFixture, *, incremental: bool = False) -> None:
        self.model = model
        self.incremental = incremental  # Whether stream items hold only the new tokens, rather than all so far.
        self.name = "acme/on-sglang"
        self.port = find_free_port()
        self.url = f"grpc://127.0.0.1:{self.port}"
        self.reset()

    def reset(self) -> None:
        self.requests: list[pb.GenerateRequest] = []
        self.text = "Hello there, world."
        self.pause_s = 0.0  # The delay after each token.
        self.running_count = 0
        self.is_warming_up = False
        # (token count, error item) pairs. Each request pops one, and sends the item after that many tokens.
        self.injected_errors: list[tuple[int, pb.GenerateStreamItem]] = []

    @property
    def sampling(self) -> pb.SamplingParams:
        """The sampling parameters of the last request."""
        return self.requests[-1].sampling_params.one

    def __enter__(self) -> Self:
        handlers = {}
        for name, method in METHODS.items():
            make_handler = (
                grpc.unary_stream_rpc_method_handler if method.is_streaming else grpc.unary_unary_rpc_method_handler
            )
            handlers[name] = make_handler(
                getattr(self, name), method.request_type.FromString, method.response_type.SerializeToString
            )
        self._server = grpc.server(ThreadPoolExecutor(16), [grpc.method_handlers_generic_handler(SERVICE, handlers)])
        self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        self._server.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._server.stop(grace=None).wait()

    def Generate(self, request: pb.GenerateRequest, context: grpc.ServicerContext) -> Iterator[pb.GenerateStreamItem]:
        prompt = get_prompt_ids(request)
        sampling = request.sampling_params.one
        max_tokens = sampling.max_new_tokens if sampling.HasField("max_new_tokens") else DEFAULT_MAX_NEW_TOKENS
        if len(prompt) + RESERVED_TOKENS + max_tokens >= CONTEXT_LENGTH:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "over the maximum context length")
        if sampling.repetition_penalty > 2:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "repetition_penalty is too high")
        self.requests.append(request)
        resumed_count = len(prompt) - len(get_prompt_ids(self.requests[0]))  # Later requests resume the first.
        ids = [*self.model.encode(self.text), self.model.eos_id][resumed_count:][:max_tokens]
        error_index, error_item = self.injected_errors.pop(0) if self.injected_errors else (None, None)
        self.running_count += 1
        try:
            for end in range(1, len(ids) + 1):
                if not context.is_active():
                    return
                if end - 1 == error_index:
                    time.sleep(ERROR_DELAY_S)
                    yield error_item
                    return
                if request.stream or end == len(ids):
                    start = end - 1 if request.stream and self.incremental else 0
                    yield self._make_stream_item(request, ids, start=start, end=end)
                time.sleep(self.pause_s)
        finally:
            self.running_count -= 1

    def _make_stream_item(
        self, request: pb.GenerateRequest, ids: list[int], start: int, end: int
    ) -> pb.GenerateStreamItem:
        meta_info = pb.GenerateMetaInfo(prompt_tokens=len(get_prompt_ids(request)), cached_tokens=CACHED_TOKENS)
        if end == len(ids):
            reasons = meta_info.finish_reason
            reason = reasons.stop if ids[-1] == self.model.eos_id else reasons.length
            reason.SetInParent()
        logprob_positions = range(start, end) if request.return_logprob.one else ()
        for position in logprob_positions:
            meta_info.output_token_logprobs.entries.add(logprob=-position, token_id=ids[position])
            for rank in range(request.top_logprobs_num.one):
                top_logprobs = meta_info.output_top_logprobs[-1] if rank else meta_info.output_top_logprobs.add()
                top_logprobs.row.entries.add(logprob=-position - rank, token_id=ids[position] + rank)
        return pb.GenerateStreamItem(frame={"meta_info": meta_info, "output_ids": {"ids": ids[start:end]}})

    def HealthCheck(self, request: object, context: grpc.ServicerContext) -> pb.HealthCheckResponse:
        if self.is_warming_up:
            context.abort(grpc.StatusCode.UNAVAILABLE, "warming up")
        return pb.HealthCheckResponse(healthy=True)

    def GetModelInfo(self, request: object, context: object) -> pb.GetModelInfoResponse:
        return pb.GetModelInfoResponse(
            served_model_name=self.name,
            tokenizer_path=str(self.model.directory),
            is_generation=True,
            preferred_sampling_params=json.dumps({"temperature": 0.5}),
        )

    def GetServerInfo(self, request: object, context: object) -> pb.GetServerInfoResponse:
        return pb.GetServerInfoResponse(
            max_context_length=CONTEXT_LENGTH,
            max_total_num_tokens=10 * CONTEXT_LENGTH,
            num_reserved_tokens=RESERVED_TOKENS,
            incremental_streaming_output=self.incremental,
        )
