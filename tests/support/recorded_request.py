"""One Generate call to the mock vLLM engine: runs its script, and keeps its input and output for assertions."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable, Sequence

import grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from tests.support.model import ModelFixture
from tests.support.script import Fail, Finish, Latch, Pause, Script

# Of the alternative token ids, only 100 has a higher logprob than the sampled token, which thus ranks second.
SAMPLED_LOGPROB = -1.0
ALTERNATIVE_LOGPROBS = {100: -0.5} | {100 + rank: -1.0 - rank for rank in range(1, 20)}
LATCH_POLL_INTERVAL_S = 0.01

# Returns an awaitable that delays the request's next chunk, or None to send the chunk immediately.
type ChunkDelayHook = Callable[[RecordedRequest], Awaitable[object] | None]


class RecordedRequest:
    script: Script

    def __init__(
        self, message: pb.GenerateRequest, model: ModelFixture, context_length: int, cached_tokens: int
    ) -> None:
        self.message = message
        self.request_id = message.request_id
        self.is_streaming = message.stream
        self.sampling = message.sampling_params
        self.resumed_token_count = 0  # The number of the script's tokens that the prompt already contains.
        self.output_ids: list[int] = []
        self.finish_reason: str | None = None
        self.is_running = True
        self._model = model
        self._prompt_tokens = len(message.tokenized.input_ids)
        self._cached_tokens = cached_tokens
        remaining_context = context_length - self._prompt_tokens
        self._max_tokens = min(remaining_context, self.sampling.max_tokens or remaining_context)
        self._stop_ids = set(self.sampling.stop_token_ids)
        if not self.sampling.ignore_eos:
            self._stop_ids.add(model.eos_id)
        self._has_logprobs = self.sampling.HasField("logprobs")
        self._completion_count = 1
        self._loop = asyncio.get_running_loop()
        self._abort_event = asyncio.Event()

    @functools.cached_property
    def prompt_ids(self) -> list[int]:
        return self.message.tokenized.input_ids[:]

    @functools.cached_property
    def prompt(self) -> str:
        return self._model.decode(self.prompt_ids)

    @property
    def images(self) -> list[str]:
        return [item.url for item in self.message.media_refs.items]

    def abort(self) -> None:
        """End the generation with the finish reason "abort". Any thread may call this."""
        self._loop.call_soon_threadsafe(self._abort_event.set)

    def get_resume_position(self, message: pb.GenerateRequest) -> int:
        """Return the script position from which `message` continues this request, or 0 if it does not.

        It does if its prompt is this request's prompt followed by a prefix of this request's output.
        """
        token_ids = message.tokenized.input_ids
        added_count = len(token_ids) - self._prompt_tokens
        if not 0 < added_count <= len(self.output_ids):
            return 0
        if token_ids[self._prompt_tokens :] != self.output_ids[:added_count]:
            return 0
        return self.resumed_token_count + added_count if token_ids[: self._prompt_tokens] == self.prompt_ids else 0

    async def run_script(self, context: grpc.aio.ServicerContext, delay_chunk: ChunkDelayHook | None) -> None:
        """Run `self.script`, and write to `context` the messages that vLLM would send."""
        try:
            last_chunk = await self._write_chunks(context, delay_chunk)
            # In a stream, vLLM's last message repeats the last chunk rather than the full output.
            completion = self._make_completion(last_chunk if self.is_streaming else self.output_ids)
            for _ in range(self._completion_count):
                await context.write(completion)
        except asyncio.CancelledError:
            self.finish_reason = self.finish_reason or "abort"
            raise
        finally:
            self.is_running = False

    async def _write_chunks(self, context: grpc.aio.ServicerContext, delay_chunk: ChunkDelayHook | None) -> list[int]:
        """Run actions until one sets `finish_reason`, and return the token ids of the last chunk."""
        token_ids: list[int] = []
        for action in self.script.iterate_actions(self.resumed_token_count):
            match action:
                case list():
                    if delay_chunk and (delay := delay_chunk(self)):
                        await delay
                    token_ids = self._append_output(action)
                    if self.is_streaming:
                        await context.write(self._make_chunk(token_ids))
                case Pause(seconds):
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._abort_event.wait(), seconds)
                case Latch():
                    action.reached_event.set()
                    # The test thread sets a threading.Event, which cannot be awaited.
                    while not (action.released_event.is_set() or self._abort_event.is_set()):  # noqa: ASYNC110
                        await asyncio.sleep(LATCH_POLL_INTERVAL_S)
                case Fail(code, details, times) if times > 0:
                    action.times -= 1
                    await context.abort(code, details)
                case Finish(reason, completions):
                    self.finish_reason = reason
                    self._completion_count = completions
            if self.finish_reason:
                return token_ids
            if self._abort_event.is_set():
                self.finish_reason = "abort"
                if self.is_streaming:
                    await context.write(self._make_chunk([]))
                return []
        self.finish_reason = "stop"
        return token_ids

    def _append_output(self, token_ids: list[int]) -> list[int]:
        """Append `token_ids` to the output, up to a stop token or the token limit, and return the appended ids."""
        start = len(self.output_ids)
        for token_id in token_ids:
            self.output_ids.append(token_id)
            if token_id in self._stop_ids:
                self.finish_reason = "stop"
                break
            if len(self.output_ids) == self._max_tokens:
                self.finish_reason = "length"
                break
        return self.output_ids[start:]

    def _make_chunk(self, token_ids: list[int]) -> pb.GenerateResponse:
        chunk = pb.GenerateStreamChunk(
            token_ids=token_ids,
            prompt_tokens=self._prompt_tokens,
            completion_tokens=len(token_ids),
            cached_tokens=self._cached_tokens,
            output_logprobs=self._make_logprobs(token_ids) if self._has_logprobs else None,
        )
        return pb.GenerateResponse(chunk=chunk)

    def _make_completion(self, token_ids: list[int]) -> pb.GenerateResponse:
        completion = pb.GenerateComplete(
            output_ids=token_ids,
            finish_reason=self.finish_reason,
            prompt_tokens=self._prompt_tokens,
            completion_tokens=len(token_ids),
            cached_tokens=self._cached_tokens,
            output_logprobs=self._make_logprobs(token_ids) if self._has_logprobs else None,
        )
        if self.finish_reason == "stop" and token_ids and token_ids[-1] in self.sampling.stop_token_ids:
            completion.matched_token_id = token_ids[-1]
        return pb.GenerateResponse(complete=completion)

    def _make_logprobs(self, token_ids: list[int]) -> pb.OutputLogProbs:
        """As in vLLM, each top list starts with the sampled token, may repeat it, and has the requested length."""
        top_logprobs = []
        for token_id in token_ids:
            logprobs = ALTERNATIVE_LOGPROBS | {token_id: SAMPLED_LOGPROB}
            ranked_ids = sorted(logprobs, key=logprobs.get, reverse=True)
            top_ids = [token_id, *ranked_ids][: self.sampling.logprobs]
            top_logprobs.append({"token_ids": top_ids, "values": [logprobs[top_id] for top_id in top_ids]})
        return pb.OutputLogProbs(
            token_ids=token_ids, token_logprobs=[SAMPLED_LOGPROB] * len(token_ids), top_logprobs=top_logprobs
        )


def are_prompts_prefix_chained(requests: Sequence[RecordedRequest]) -> bool:
    """Assert that each prompt starts with the previous one, and return whether there were two or more."""
    for previous, current in itertools.pairwise(requests):
        assert current.prompt.startswith(previous.prompt)
    return len(requests) > 1
