"""Serves an encoder model's Embed method."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from tokenbus.engine.encoder import EncoderModel
from tokenbus.engine.service import Context, EngineService, unpack_prompt
from tokenbus.engine.validation import InvalidRequestError, validate_prompt
from tokenbus.protos import vllm_pb2 as pb


class EmbeddingService(EngineService):
    def __init__(self, name: str, model_directory: Path, model: EncoderModel) -> None:
        super().__init__(name, model_directory, config=model.config, context_length=model.context_length)
        self._model = model
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        try:
            prompt = unpack_prompt(request.tokenized)
            validate_prompt(prompt, max_length=self._model.context_length, vocab_size=self._model.config.vocab_size)
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        embedding = await asyncio.wrap_future(self._executor.submit(self._model.compute_embedding, prompt))
        return pb.EmbedResponse(embedding=embedding.tolist(), prompt_tokens=len(prompt))
