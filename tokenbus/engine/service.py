"""The gRPC methods that do not depend on the model's task, with vLLM's semantics."""

import hashlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from tokenbus.engine.checkpoint import zip_tokenizer
from tokenbus.engine.config import BaseConfig
from tokenbus.engine.scheduler import MAX_RUNNING_REQUESTS
from tokenbus.engine.validation import InvalidRequestError
from tokenbus.protos import vllm_pb2 as pb
from tokenbus.protos.vllm_service import METHODS, SERVICE

TOKENIZER_CHUNK_BYTES = 2**20

type Context = grpc.aio.ServicerContext[Any, Any]


class EngineService:
    """A subclass overrides either Generate or Embed."""

    def __init__(self, name: str, model_directory: Path, *, config: BaseConfig, context_length: int) -> None:
        self._tokenizer_zip = zip_tokenizer(model_directory)
        self._model_info = pb.GetModelInfoResponse(
            model_path=name,
            served_model_name=name,
            tokenizer_path=name,
            model_type=config.model_type,
            max_context_length=context_length,
            vocab_size=config.vocab_size,
        )

    def create_rpc_handler(self) -> grpc.GenericRpcHandler:
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for name, method in METHODS.items():
            create_handler: Callable[..., grpc.RpcMethodHandler[Any, Any]] = (
                grpc.unary_stream_rpc_method_handler if method.is_streaming else grpc.unary_unary_rpc_method_handler
            )
            handlers[name] = create_handler(
                getattr(self, name), method.request_type.FromString, method.response_type.SerializeToString
            )
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        message = f"{self._model_info.served_model_name} is an embedding model and cannot generate text."
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, message)

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        message = (
            f"{self._model_info.served_model_name} is not an embedding model. "
            "Serve one, for example with --model sentence-transformers/all-MiniLM-L6-v2."
        )
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, message)

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.Empty:
        return pb.Empty()

    async def HealthCheck(self, request: pb.Empty, context: Context) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(healthy=True)

    async def GetModelInfo(self, request: pb.Empty, context: Context) -> pb.GetModelInfoResponse:
        return self._model_info

    async def GetServerInfo(self, request: pb.Empty, context: Context) -> pb.GetServerInfoResponse:
        return pb.GetServerInfoResponse(server_type="vllm-grpc", max_num_seqs=MAX_RUNNING_REQUESTS)

    async def GetTokenizer(self, request: pb.Empty, context: Context) -> AsyncIterator[pb.GetTokenizerChunk]:
        archive = self._tokenizer_zip
        for start in range(0, len(archive), TOKENIZER_CHUNK_BYTES):
            end = start + TOKENIZER_CHUNK_BYTES
            digest = hashlib.sha256(archive).hexdigest() if end >= len(archive) else ""
            yield pb.GetTokenizerChunk(data=archive[start:end], sha256=digest)


def unpack_prompt(tokenized: pb.TokenizedInput) -> list[int]:
    try:
        return list(pb.UnpackedInput.FromString(tokenized.SerializeToString()).input_ids)
    except DecodeError:
        raise InvalidRequestError("input_ids is not a list of token ids.") from None
