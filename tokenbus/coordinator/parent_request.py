"""Splits an API call with `n` choices or several prompts into child requests, and merges their output."""

import asyncio

from msgspec.structs import replace

from tokenbus.apis.registry import create_encoder, merge_bodies
from tokenbus.coordinator.output_stream import OutputStream
from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.request import InferenceCall, InferenceRequest
from tokenbus.schemas.stored.tokens import Usage


def create_child_requests(call: InferenceCall) -> list[InferenceRequest]:
    """Return `call.choice_count` consecutive requests per input. With a seed, each choice gets its own."""
    params = call.params
    child_count = len(call.inputs) * call.choice_count
    if child_count == 1:
        return [InferenceRequest(params, call.inputs[0])]
    requests = []
    for index in range(child_count):
        input_index, seed_offset = divmod(index, call.choice_count)
        sampling = params.sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=(sampling.seed + seed_offset) % 2**63)
        child_params = replace(params, sampling=sampling, choice_index=index, child_count=child_count)
        requests.append(InferenceRequest(child_params, call.inputs[input_index]))
    return requests


class ParentRequest:
    """Implements OutputStream."""

    def __init__(self, children: list[OutputStream], choice_count: int) -> None:
        self.params = children[0].params
        self.is_done = False
        self._children = children
        self._choice_count = choice_count
        self._pending_reads: dict[asyncio.Task[bytes], OutputStream] = {}
        self._children_to_read = children
        self._is_first_read = True

    @property
    def usage(self) -> Usage:
        """Each prompt's tokens count once, however many choices it has."""
        total = sum((child.usage for child in self._children), Usage())
        prompts = sum((child.usage for child in self._children[:: self._choice_count]), Usage())
        return replace(total, input_tokens=prompts.input_tokens, cached_tokens=prompts.cached_tokens)

    async def read(self) -> bytes:
        # The first read waits for all children, so that the rejection of any of them is an HTTP error.
        return_when = asyncio.FIRST_EXCEPTION if self._is_first_read else asyncio.FIRST_COMPLETED
        self._is_first_read = False
        self._pending_reads |= {asyncio.create_task(child.read()): child for child in self._children_to_read}
        await asyncio.wait(self._pending_reads, return_when=return_when)
        finished_reads = [task for task in self._pending_reads if task.done()]
        chunks = [task.result() for task in finished_reads]
        self._children_to_read = [child for child in map(self._pending_reads.pop, finished_reads) if not child.is_done]
        if self._children_to_read or self._pending_reads:
            return b"".join(chunks)
        self.is_done = True
        if not self.params.stream:
            return merge_bodies(self.params, chunks, self.usage)
        encoder = create_encoder(self.params)
        encoder.end_merged_stream(self.usage)
        return b"".join(chunks) + encoder.drain_buffer()

    async def encode_failure(self, error_info: ErrorInfo) -> bytes:
        return await self._children[0].encode_failure(error_info)

    def cancel(self) -> None:
        for task in self._pending_reads:
            task.add_done_callback(discard_task_exception)
        for child in self._children:
            child.cancel()


def discard_task_exception(task: asyncio.Task[object]) -> None:
    """Mark the exception of the finished `task` as retrieved, so that asyncio does not log it."""
    if not task.cancelled():
        task.exception()
