"""Buffers an engine's output tokens and forwards them to a postprocess worker in chunks."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

import msgspec
from msgspec.structs import replace

from tokenbus.bus.node import Node
from tokenbus.schemas.bus_messages import (
    AttemptProgress,
    GenerateRequest,
    PostprocessParams,
    ReattachRequest,
    StreamHeader,
    TokenChunk,
)
from tokenbus.schemas.events import EngineFinishReason
from tokenbus.schemas.stored.tokens import TokenLogprobs

FLUSH_INTERVAL_S = 0.024  # With the send delays of two bus hops, a token is delayed by at most 30 ms.
# The first tokens are sent immediately. The first visible word can be third, after `<think>` and a newline.
UNBUFFERED_TOKEN_COUNT = 3


class PromptTokenCounts(Protocol):
    @property
    def prompt_tokens(self) -> int: ...
    @property
    def cached_tokens(self) -> int: ...


class FlushTimer:
    """One timer for all streams, so that their tokens share a bus message and each downstream process wakes once."""

    def __init__(self) -> None:
        self._scheduled_forwarders: list[TokenForwarder] = []
        self._loop = asyncio.get_running_loop()

    def schedule_flush(self, forwarder: TokenForwarder) -> None:
        if not self._scheduled_forwarders:
            self._loop.call_later(FLUSH_INTERVAL_S, self._flush_forwarders)
        self._scheduled_forwarders.append(forwarder)

    def _flush_forwarders(self) -> None:
        forwarders = self._scheduled_forwarders
        self._scheduled_forwarders = []
        for forwarder in forwarders:
            if forwarder.pending_ids:
                forwarder.flush()


class TokenForwarder:
    """Forwards the output of one engine call, and keeps it for a postprocess worker that takes over."""

    def __init__(self, node: Node, flush_timer: FlushTimer, request: GenerateRequest) -> None:
        self.pending_ids: list[int] = []
        self._pending_logprobs: list[TokenLogprobs] = []
        self._node = node
        self._flush_timer = flush_timer
        self._attempt = request.attempt
        self._postprocess_params = request.postprocess_params
        self._chunk_index = 0
        self._header: StreamHeader | None = None
        self._forwarded_ids: list[int] = []
        self._forwarded_logprobs: list[TokenLogprobs] = []
        self._finish_reason: EngineFinishReason | None = None

    def add_tokens(
        self,
        token_ids: Sequence[int],
        finish_reason: EngineFinishReason | None,
        prompt_counts: PromptTokenCounts,
        logprobs: Sequence[TokenLogprobs],
    ) -> None:
        """Buffer `token_ids` until the timer fires. The first and last tokens of a stream are sent immediately."""
        self._pending_logprobs += logprobs
        is_flush_scheduled = bool(self.pending_ids)
        self.pending_ids += token_ids[:]  # Slicing a protobuf field is faster than iterating over it.
        if self._chunk_index == 0:
            header = StreamHeader(
                self._attempt, self._postprocess_params, prompt_counts.prompt_tokens, prompt_counts.cached_tokens
            )
            self.flush(finish_reason, header)
            if self._attempt.is_suspect:
                progress = AttemptProgress(self._attempt.attempt_id, has_token=True)
                self._node.send_message(self._attempt.coordinator, progress)
        elif finish_reason or len(self._forwarded_ids) < UNBUFFERED_TOKEN_COUNT:
            self.flush(finish_reason)
        elif not is_flush_scheduled:
            self._flush_timer.schedule_flush(self)

    def flush(self, finish_reason: EngineFinishReason | None = None, header: StreamHeader | None = None) -> None:
        chunk = TokenChunk(
            self._attempt.attempt_id, self._chunk_index, self.pending_ids, finish_reason, header, self._pending_logprobs
        )
        self._node.send_message(self._attempt.postprocessor, chunk)
        self._chunk_index += 1
        self._header = header or self._header
        self._finish_reason = finish_reason
        self._forwarded_ids += self.pending_ids
        self._forwarded_logprobs += self._pending_logprobs
        self.pending_ids = []
        self._pending_logprobs = []

    def redirect_output(self, request: ReattachRequest) -> bool:
        """Send the output that the coordinator lacks, and all later output, to the postprocessor of `request.attempt`.

        Return whether the coordinator lacked any.
        """
        params = msgspec.msgpack.decode(self._postprocess_params, type=PostprocessParams)
        token_ids = params.resume_state.token_ids + self._forwarded_ids + self.pending_ids
        logprobs = params.resume_state.logprobs + self._forwarded_logprobs + self._pending_logprobs
        resume_state = replace(
            params.resume_state,
            token_ids=token_ids[: request.token_count],
            logprobs=logprobs[: request.token_count],
            sequence_number=request.sequence_number,
            prompt_usage=request.prompt_usage,
        )
        self._attempt = request.attempt
        self._postprocess_params = msgspec.msgpack.encode(replace(params, resume_state=resume_state))
        self._chunk_index = 0
        self._forwarded_ids = []
        self._forwarded_logprobs = []
        self.pending_ids = token_ids[request.token_count :]
        self._pending_logprobs = logprobs[request.token_count :]
        if self._header:
            header = replace(self._header, attempt=self._attempt, postprocess_params=self._postprocess_params)
            self.flush(self._finish_reason, header)
        return bool(self._forwarded_ids or self._finish_reason)
