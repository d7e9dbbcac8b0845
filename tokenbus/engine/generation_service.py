"""Serves a decoder model's Generate and Abort methods."""

import asyncio
from pathlib import Path
from typing import Any

import grpc
import msgspec

from tokenbus.engine.config import read_sampling_defaults
from tokenbus.engine.constraints import GrammarCompiler
from tokenbus.engine.decoder import DecoderModel
from tokenbus.engine.sampler import SampledToken
from tokenbus.engine.scheduler import Scheduler
from tokenbus.engine.service import Context, EngineService, unpack_prompt
from tokenbus.engine.validation import InvalidRequestError, validate_prompt, validate_sampling_params
from tokenbus.protos import vllm_pb2 as pb


class GenerationService(EngineService):
    def __init__(self, name: str, model_directory: Path, model: DecoderModel) -> None:
        super().__init__(name, model_directory, config=model.config, context_length=model.config.context_length)
        self._config = model.config
        self._scheduler = Scheduler(model)
        self._grammar_compiler = GrammarCompiler(model_directory, model.config.vocab_size, model.eos_ids)
        self._model_info.is_generation = True
        self._model_info.eos_token_ids.extend(model.eos_ids)
        # As in vLLM, the defaults are only reported. The caller applies them.
        sampling_defaults = msgspec.json.encode(read_sampling_defaults(model_directory)).decode()
        if sampling_defaults != "{}":
            self._model_info.default_sampling_params_json = sampling_defaults

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        params = request.sampling_params
        try:
            prompt = unpack_prompt(request.tokenized)
            # One position is reserved for the first output token.
            validate_prompt(prompt, max_length=self._config.context_length - 1, vocab_size=self._config.vocab_size)
            validate_sampling_params(params, self._config.vocab_size)
            matcher = await asyncio.to_thread(self._grammar_compiler.create_matcher, params)
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

        def get_common_fields(tokens: list[SampledToken]) -> dict[str, Any]:
            return {
                "prompt_tokens": len(prompt),
                "completion_tokens": len(tokens),
                "cached_tokens": output_queue.cached_tokens,
                "output_logprobs": _encode_logprobs(tokens, params.logprobs),
            }

        async def send_chunk(tokens: list[SampledToken]) -> None:
            chunk = pb.GenerateStreamChunk(token_ids=[token.id for token in tokens], **get_common_fields(tokens))
            await context.write(pb.GenerateResponse(chunk=chunk))

        # Unlike `yield`, `context.write` lets a cancelled call exit this block immediately.
        with self._scheduler.start_request(request.request_id, prompt, params=params, matcher=matcher) as output_queue:
            output: list[SampledToken] = []
            async for token in output_queue.read_tokens():
                output.append(token)
                if request.stream:
                    await send_chunk([token])
        if request.stream and output_queue.finish_reason == "abort":
            output = []
            await send_chunk(output)
        if request.stream:
            output = output[-1:]  # A stream's GenerateComplete repeats only the last chunk.
        complete = pb.GenerateComplete(
            output_ids=[token.id for token in output],
            finish_reason=output_queue.finish_reason,
            matched_token_id=output_queue.matched_token_id,
            **get_common_fields(output),
        )
        await context.write(pb.GenerateResponse(complete=complete))

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.Empty:
        self._scheduler.abort_requests(set(request.request_ids))
        return pb.Empty()


def _encode_logprobs(tokens: list[SampledToken], top_count: int) -> pb.OutputLogProbs | None:
    message = pb.OutputLogProbs()
    for token in tokens:
        if token.logprobs:
            message.token_ids.append(token.id)
            message.token_logprobs.append(token.logprobs[token.id])
            if top_count:
                message.top_logprobs.add(
                    token_ids=[*token.logprobs][:top_count], values=[*token.logprobs.values()][:top_count]
                )
    return message if message.token_ids else None
