"""The EngineClient for vLLM's gRPC protocol."""

import hashlib
from itertools import chain, repeat
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from msgspec.structs import replace

from tokenbus.protos import vllm_pb2 as pb
from tokenbus.protos.vllm_service import METHODS, SERVICE
from tokenbus.schemas.bus_messages import EmbedRequest, GenerateRequest
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.events import EngineFinishReason
from tokenbus.schemas.request import SamplingParams
from tokenbus.schemas.stored.tokens import TokenLogprobs
from tokenbus.workers.dispatch.client import (
    CALL_TIMEOUT_S,
    MIN_TOP_P,
    PROBE_PROMPT,
    EngineInfo,
    build_token_logprobs,
    create_stubs,
    parse_sampling_defaults,
)
from tokenbus.workers.dispatch.engine_errors import (
    convert_rpc_error,
    make_engine_error,
    make_no_completion_error,
    make_no_logprobs_error,
)
from tokenbus.workers.dispatch.token_forwarder import TokenForwarder

DOWNLOAD_TIMEOUT_S = 120

_FINISH_REASONS: dict[str, EngineFinishReason] = {"stop": "stop", "length": "length", "tool_calls": "tool_calls"}
_MAX_LOGPROBS = 20
_SEED_MODULUS = 2**31


class VllmClient:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.received_message_count = 0
        self._stubs = create_stubs(channel, SERVICE, METHODS)
        self._standard_health_stub: Any = channel.unary_unary(
            "/grpc.health.v1.Health/Check",
            health_pb2.HealthCheckRequest.SerializeToString,
            health_pb2.HealthCheckResponse.FromString,
        )

    async def is_serving(self) -> bool:
        """Use the standard gRPC health service if available, because vLLM's own does not report warm-up."""
        if self._standard_health_stub:
            try:
                response = await self._standard_health_stub(health_pb2.HealthCheckRequest(), timeout=CALL_TIMEOUT_S)
                return bool(response.status == health_pb2.HealthCheckResponse.SERVING)
            except grpc.aio.AioRpcError as error:
                if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                    raise
                self._standard_health_stub = None
        return bool((await self._stubs["HealthCheck"](pb.Empty(), timeout=CALL_TIMEOUT_S)).healthy)

    async def fetch_identity(self) -> object:
        info: pb.GetModelInfoResponse = await self._stubs["GetModelInfo"](pb.Empty(), timeout=CALL_TIMEOUT_S)
        info.DiscardUnknownFields()
        return info

    async def send_probe(self, request_id: str, *, is_embedding: bool) -> None:
        prompt = pb.TokenizedInput(input_ids=PROBE_PROMPT)
        if is_embedding:
            await self._stubs["Embed"](pb.EmbedRequest(request_id=request_id, tokenized=prompt))
            return
        sampling_params = _build_sampling_params(SamplingParams(max_tokens=1))
        request = pb.GenerateRequest(request_id=request_id, tokenized=prompt, sampling_params=sampling_params)
        async for _ in self._stubs["Generate"](request):
            pass

    async def fetch_info(self) -> EngineInfo:
        info: pb.GetModelInfoResponse = await self._stubs["GetModelInfo"](pb.Empty(), timeout=CALL_TIMEOUT_S)
        server: pb.GetServerInfoResponse = await self._stubs["GetServerInfo"](pb.Empty(), timeout=CALL_TIMEOUT_S)
        return EngineInfo(
            name=info.served_model_name or info.model_path,
            context_length=info.max_context_length,
            eos_ids=tuple(info.eos_token_ids),
            default_sampling=parse_sampling_defaults(info.default_sampling_params_json),
            tokenizer_path=info.tokenizer_path or info.model_path,
            supports_vision=info.supports_vision and bool(server.mm_processor),
            capacity=server.max_num_seqs,
            is_embedding=not info.is_generation,
        )

    async def download_tokenizer_archive(self) -> bytes | None:
        """Return None if the engine has no files to send, as for a model loaded by its Hugging Face name."""
        try:
            chunks = [chunk async for chunk in self._stubs["GetTokenizer"](pb.Empty(), timeout=DOWNLOAD_TIMEOUT_S)]
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise
            return None
        data = b"".join(chunk.data for chunk in chunks)
        if not chunks or hashlib.sha256(data).hexdigest() != chunks[-1].sha256:
            raise ValueError("its tokenizer archive is empty or fails the SHA-256 check")
        return data

    async def generate(self, request: GenerateRequest, forwarder: TokenForwarder) -> None:
        try:
            await self._run_generate_call(request, forwarder)
        except ApiError as error:
            # With speculative decoding, vLLM rejects every logit_bias, and does not report that mode in advance.
            is_bias_rejected = error.info.code == "engine_refused" and "logit_bias" in error.info.message
            if not (is_bias_rejected and request.is_logit_bias_optional):
                raise
            await self._run_generate_call(
                replace(request, sampling=replace(request.sampling, logit_bias=None)), forwarder
            )

    async def _run_generate_call(self, request: GenerateRequest, forwarder: TokenForwarder) -> None:
        call = self._stubs["Generate"](_build_generate_request(request))
        top_logprobs_count = request.sampling.logprobs
        has_received_chunk = False
        completion = None
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                self.received_message_count += 1
                if not response.HasField("complete"):
                    has_received_chunk = True
                    chunk = response.chunk
                    logprobs = () if top_logprobs_count is None else _parse_logprobs(chunk, top_logprobs_count)
                    forwarder.add_tokens(chunk.token_ids, None, chunk, logprobs)
                elif completion is None:
                    completion = response.complete
                else:
                    raise ApiError(500, "several_completions", "The engine sent several completions for one request.")
        except grpc.aio.AioRpcError as error:
            raise convert_rpc_error(error) from None
        finally:
            call.cancel()
        if completion is None:
            raise make_no_completion_error()
        finish_reason = _FINISH_REASONS.get(completion.finish_reason)
        if finish_reason is None:
            raise make_engine_error(f"it ended the request with {completion.finish_reason!r}")
        if has_received_chunk:  # The completion only repeats the last chunk's tokens.
            forwarder.add_tokens((), finish_reason, completion, ())
        else:
            logprobs = () if top_logprobs_count is None else _parse_logprobs(completion, top_logprobs_count)
            forwarder.add_tokens(completion.output_ids, finish_reason, completion, logprobs)

    async def embed(self, request: EmbedRequest) -> tuple[list[float], int]:
        rpc_request = pb.EmbedRequest(
            request_id=request.attempt.attempt_id, tokenized=pb.TokenizedInput(input_ids=request.prompt)
        )
        try:
            response: pb.EmbedResponse = await self._stubs["Embed"](rpc_request)
        except grpc.aio.AioRpcError as error:
            raise convert_rpc_error(error) from None
        self.received_message_count += 1
        return response.embedding[:], response.prompt_tokens


def _parse_logprobs(
    message: pb.GenerateStreamChunk | pb.GenerateComplete, top_logprobs_count: int
) -> list[TokenLogprobs]:
    output_logprobs = message.output_logprobs
    token_ids = message.token_ids if isinstance(message, pb.GenerateStreamChunk) else message.output_ids
    if len(output_logprobs.token_logprobs) != len(token_ids):
        raise make_no_logprobs_error()
    top_lists = chain(output_logprobs.top_logprobs, repeat(pb.TopLogProbs()))
    # Each list needs sorting, because vLLM puts the sampled token first regardless of its rank.
    return [
        build_token_logprobs(logprob, dict(zip(top_list.token_ids, top_list.values, strict=True)), top_logprobs_count)
        for logprob, top_list in zip(output_logprobs.token_logprobs, top_lists, strict=False)
    ]


def _build_generate_request(request: GenerateRequest) -> pb.GenerateRequest:
    sampling_params = _build_sampling_params(request.sampling)
    rpc_request = pb.GenerateRequest(
        request_id=request.attempt.attempt_id, stream=request.stream, sampling_params=sampling_params
    )
    rpc_request.tokenized.input_ids = request.prompt
    if request.structured_output:
        setattr(rpc_request.sampling_params, request.structured_output.kind, request.structured_output.source)
        rpc_request.sampling_params.grammar_from_first_token = True  # Our grammars include the reasoning section.
    for url in request.images:
        rpc_request.media_refs.items.add(modality=pb.IMAGE, url=url)
    return rpc_request


def _build_sampling_params(sampling: SamplingParams) -> pb.SamplingParams:
    return pb.SamplingParams(
        n=1,
        max_tokens=sampling.max_tokens,
        min_tokens=sampling.min_tokens,
        temperature=sampling.temperature,
        # vLLM treats top_p=0 as unset, which would sample from all tokens instead of only the most likely.
        top_p=None if sampling.top_p is None else max(sampling.top_p, MIN_TOP_P),
        top_k=None if sampling.top_k is None else max(int(sampling.top_k), 0),
        min_p=sampling.min_p,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        repetition_penalty=sampling.repetition_penalty,
        seed=None if sampling.seed is None else sampling.seed % _SEED_MODULUS,
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=sampling.ignore_eos,
        logit_bias=sampling.logit_bias,
        # Request one extra entry, because vLLM includes the sampled token in the list.
        logprobs=None if sampling.logprobs is None else min(sampling.logprobs + 1, _MAX_LOGPROBS),
    )
