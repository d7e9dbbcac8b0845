"""The EngineClient for SGLang's native gRPC protocol."""

from http import HTTPStatus
from itertools import chain, repeat

import grpc

from tokenbus.protos import sglang_pb2 as pb
from tokenbus.protos.sglang_service import METHODS, SERVICE
from tokenbus.schemas.bus_messages import EmbedRequest, GenerateRequest
from tokenbus.schemas.errors import ApiError, make_bad_request_error, make_unavailable_error
from tokenbus.schemas.events import EngineFinishReason
from tokenbus.schemas.request import SamplingParams
from tokenbus.schemas.stored.tokens import TokenLogprobs
from tokenbus.workers.dispatch.client import (
    CALL_TIMEOUT_S,
    MIN_LOGPROB,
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
    make_overloaded_error,
    make_rejection_error,
)
from tokenbus.workers.dispatch.token_forwarder import TokenForwarder

# The health check generates a token, so it can queue behind a long prefill. SGLang's own timeout for it is 20 s.
HEALTH_CHECK_TIMEOUT_S = 25
# SGLang rejects a prompt within this many tokens of its limit, and a resumed request's prompt includes its output.
_CONTEXT_MARGIN_TOKENS = 6
_SEED_MODULUS = 2**63
_TOP_K_DISABLED = -1
_REJECTION_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.CONTENT_TOO_LARGE, HTTPStatus.UNPROCESSABLE_CONTENT)


class SglangClient:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.received_message_count = 0
        self._stubs = create_stubs(channel, SERVICE, METHODS)
        self._sends_deltas = False

    async def is_serving(self) -> bool:
        await self.fetch_identity()  # Returns promptly even under load.
        try:
            return bool((await self._stubs["HealthCheck"](pb.Empty(), timeout=HEALTH_CHECK_TIMEOUT_S)).healthy)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
            return False  # The engine is warming up, draining or stalled.

    async def fetch_identity(self) -> object:
        info: pb.GetModelInfoResponse = await self._stubs["GetModelInfo"](pb.Empty(), timeout=CALL_TIMEOUT_S)
        info.DiscardUnknownFields()
        return info

    async def send_probe(self, request_id: str, *, is_embedding: bool) -> None:
        request = pb.GenerateRequest()
        request.rid.one = request_id
        request.input_ids.one.ids = PROBE_PROMPT
        request.sampling_params.one.CopyFrom(_build_sampling_params(SamplingParams(max_tokens=1)))
        async for _ in self._stubs["Generate"](request):
            pass

    async def fetch_info(self) -> EngineInfo:
        info: pb.GetModelInfoResponse = await self._stubs["GetModelInfo"](pb.Empty(), timeout=CALL_TIMEOUT_S)
        if not info.is_generation:
            raise ValueError("its model does not generate, and SGLang has no embeddings over gRPC")
        server: pb.GetServerInfoResponse = await self._stubs["GetServerInfo"](
            pb.Empty(), timeout=HEALTH_CHECK_TIMEOUT_S
        )
        self._sends_deltas = server.incremental_streaming_output
        # SGLang rejects a request whose prompt length plus output limit exceeds this. vLLM truncates the output.
        max_total_tokens = min(server.max_context_length, server.max_total_num_tokens or server.max_context_length)
        return EngineInfo(
            name=info.served_model_name or info.model_path,
            context_length=max_total_tokens - server.num_reserved_tokens - _CONTEXT_MARGIN_TOKENS,
            eos_ids=(),
            default_sampling=parse_sampling_defaults(info.preferred_sampling_params),
            tokenizer_path=info.tokenizer_path or info.model_path,
            supports_vision=False,  # SGLang does not report vision support.
            capacity=server.deployment_info.max_running_requests,
            uses_generation_config=True,  # SGLang's HTTP server applies that file, and its gRPC service does not.
        )

    async def download_tokenizer_archive(self) -> bytes | None:
        return None

    async def generate(self, request: GenerateRequest, forwarder: TokenForwarder) -> None:
        call = self._stubs["Generate"](_build_generate_request(request))
        top_logprobs_count = request.sampling.logprobs
        offset = 0  # The index of the first new token. Responses are cumulative unless the engine sends deltas.
        final_output = None  # Forwarded only after the stream ends without an error.
        try:
            while (item := await call.read()) is not grpc.aio.EOF:
                self.received_message_count += 1
                if item.HasField("error"):
                    raise _convert_status_error(item.error.error.code, item.error.error.message)
                response: pb.GenerateResponse = item.frame
                meta_info = response.meta_info
                token_ids = response.output_ids.ids[offset:]
                finish_reason = (
                    _parse_finish_reason(meta_info.finish_reason) if meta_info.HasField("finish_reason") else None
                )
                if top_logprobs_count is None:
                    logprobs = []
                else:
                    logprobs = _parse_logprobs(meta_info, offset, len(token_ids), top_logprobs_count)
                if not self._sends_deltas:
                    offset += len(token_ids)
                if finish_reason:
                    final_output = (token_ids, finish_reason, meta_info, logprobs)
                elif token_ids:
                    forwarder.add_tokens(token_ids, None, meta_info, logprobs)
        except grpc.aio.AioRpcError as error:
            raise convert_rpc_error(error) from None
        finally:
            call.cancel()
        if final_output is None:
            raise make_no_completion_error()
        forwarder.add_tokens(*final_output)

    async def embed(self, request: EmbedRequest) -> tuple[list[float], int]:
        raise make_bad_request_error(
            "This model runs on SGLang, which has no embeddings over gRPC.", "model", "engine_refused"
        )


def _parse_finish_reason(reason: pb.FinishReason) -> EngineFinishReason:
    if reason.HasField("stop"):
        return "stop"
    if reason.HasField("length"):
        return "length"
    raise _convert_status_error(reason.abort.status_code, reason.abort.message or "it ended the request early")


def _convert_status_error(status: int, message: str) -> ApiError:
    if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.GATEWAY_TIMEOUT):  # The second is its queue's timeout.
        return make_overloaded_error(message)
    if status == HTTPStatus.SERVICE_UNAVAILABLE:  # The engine's queue is full, or it is draining.
        return make_unavailable_error(f"The engine cannot accept the request: {message}")
    return make_rejection_error(message) if status in _REJECTION_STATUSES else make_engine_error(message)


def _parse_logprobs(
    meta_info: pb.GenerateMetaInfo, offset: int, token_count: int, top_logprobs_count: int
) -> list[TokenLogprobs]:
    """Return the logprobs of the `token_count` tokens that start at `offset`."""
    sampled_entries = meta_info.output_token_logprobs.entries[offset:]
    if len(sampled_entries) != token_count:
        raise make_no_logprobs_error()
    top_lists = chain(meta_info.output_top_logprobs[offset:], repeat(pb.NullableTopLogprobs()))
    logprobs = []
    for sampled_entry, top_list in zip(sampled_entries, top_lists, strict=False):
        logprobs_by_id = {entry.token_id: _get_logprob(entry) for entry in top_list.row.entries}
        logprobs.append(build_token_logprobs(_get_logprob(sampled_entry), logprobs_by_id, top_logprobs_count))
    return logprobs


def _get_logprob(entry: pb.LogprobEntry) -> float:
    return entry.logprob if entry.HasField("logprob") else MIN_LOGPROB


def _build_generate_request(request: GenerateRequest) -> pb.GenerateRequest:
    rpc_request = pb.GenerateRequest(stream=request.stream)
    rpc_request.rid.one = request.key
    rpc_request.input_ids.one.ids = request.prompt
    rpc_request.sampling_params.one.CopyFrom(_build_sampling_params(request.sampling))
    if request.structured_output:
        setattr(rpc_request.sampling_params.one, request.structured_output.kind, request.structured_output.source)
    if request.sampling.logprobs is not None:
        rpc_request.return_logprob.one = True
        rpc_request.top_logprobs_num.one = request.sampling.logprobs
        rpc_request.logprob_start_len.one = -1  # Prompt logprobs would bypass the prefix cache.
    return rpc_request


def _build_sampling_params(sampling: SamplingParams) -> pb.SamplingParams:
    top_k = None
    if sampling.top_k is not None:
        top_k = int(sampling.top_k) if sampling.top_k >= 1 else _TOP_K_DISABLED
    return pb.SamplingParams(
        n=1,
        max_new_tokens=sampling.max_tokens,
        min_new_tokens=sampling.min_tokens,
        temperature=sampling.temperature,
        top_p=None if sampling.top_p is None else max(sampling.top_p, MIN_TOP_P),
        top_k=top_k,
        min_p=sampling.min_p,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        repetition_penalty=sampling.repetition_penalty,
        sampling_seed=None if sampling.seed is None else sampling.seed % _SEED_MODULUS,
        stop_token_ids=pb.Int64List(items=sampling.stop_token_ids) if sampling.stop_token_ids else None,
        ignore_eos=sampling.ignore_eos,
        logit_bias={str(token_id): bias for token_id, bias in (sampling.logit_bias or {}).items()},
        # Keep the stop token: it counts toward usage, and shows a retry that generation has already finished.
        no_stop_trim=True,
    )
