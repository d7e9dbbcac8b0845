"""Shares a decoder model between requests, round robin.

All forward passes run on one thread, whose queue holds one step of each running sequence. Only that thread accesses
the prefix cache.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from llguidance import LLMatcher

from tokenbus.engine.decoder import DecoderModel
from tokenbus.engine.prefix_cache import PrefixCache
from tokenbus.engine.sampler import SampledToken
from tokenbus.engine.sequence import Sequence
from tokenbus.protos import vllm_pb2 as pb

MAX_RUNNING_REQUESTS = 8  # Further requests wait in arrival order and hold no KV cache.


@dataclass
class RequestOutputQueue:
    """Buffers a request's tokens, so that a slow reader does not block the model thread."""

    cached_tokens: int = 0
    finish_reason: str = "abort"  # Overwritten if the sequence finishes.
    matched_token_id: int | None = None
    # Sampled tokens, followed by the finished task that produced them.
    updates: asyncio.Queue[SampledToken | asyncio.Task[None]] = field(default_factory=asyncio.Queue)

    async def read_tokens(self) -> AsyncIterator[SampledToken]:
        while isinstance(update := await self.updates.get(), SampledToken):
            yield update
        if not update.cancelled():
            update.result()  # Re-raises the exception of a failed step.


class Scheduler:
    def __init__(self, model: DecoderModel) -> None:
        self._model = model
        self._prefix_cache = PrefixCache()
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")
        self._slots = asyncio.Semaphore(MAX_RUNNING_REQUESTS)
        self._request_ids: dict[asyncio.Task[None], str] = {}

    @contextmanager
    def start_request(
        self, request_id: str, prompt: list[int], *, params: pb.SamplingParams, matcher: LLMatcher | None
    ) -> Iterator[RequestOutputQueue]:
        """Run a request until it finishes, it is aborted, or the caller exits the context."""
        output_queue = RequestOutputQueue()
        sequence = Sequence(prompt, params, matcher=matcher, model=self._model, prefix_cache=self._prefix_cache)
        task = asyncio.create_task(self._run_sequence(sequence, output_queue))
        del sequence  # The task holds the only reference, so the KV cache is freed when the task ends.
        task.add_done_callback(output_queue.updates.put_nowait)
        self._request_ids[task] = request_id
        try:
            yield output_queue
        finally:
            task.cancel()
            del self._request_ids[task]

    def abort_requests(self, request_ids: set[str]) -> None:
        for task, request_id in self._request_ids.items():
            if request_id in request_ids:
                task.cancel()

    async def _run_sequence(self, sequence: Sequence, output_queue: RequestOutputQueue) -> None:
        async with self._slots:
            while sequence.finish_reason is None:
                token = await asyncio.wrap_future(self._executor.submit(sequence.run_step))
                output_queue.cached_tokens = sequence.cached_tokens
                if token:
                    output_queue.updates.put_nowait(token)
            output_queue.finish_reason = sequence.finish_reason
            output_queue.matched_token_id = sequence.matched_token_id
