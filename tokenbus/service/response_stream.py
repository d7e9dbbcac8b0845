"""The output of a Responses call: inserts the echoed fields, and stores the response before its last event is sent."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Protocol

from msgspec.structs import replace

from tokenbus.apis.registry import create_encoder, encode_error
from tokenbus.apis.sse import KEEP_ALIVE_COMMENT, parse_events
from tokenbus.coordinator.output_stream import OutputStream
from tokenbus.schemas.bus_messages import FinalResponse, ResumeState
from tokenbus.schemas.errors import ApiError, ErrorInfo
from tokenbus.schemas.request import ResponsesCall
from tokenbus.schemas.stored.responses import ECHO_PLACEHOLDER, JobStatus, StoredResponse
from tokenbus.schemas.stored.tokens import Usage

type ResponseHandler = Callable[[StoredResponse], Awaitable[None]]

# Codex's idle timeout ignores comments, so every fourth keep-alive also sends `response.in_progress`.
_KEEP_ALIVES_PER_EVENT = 4


class ResponseSource(OutputStream, Protocol):
    """A single request or an agent loop. Its output contains ECHO_PLACEHOLDER."""

    @property
    def resume_state(self) -> ResumeState: ...

    @property
    def final_response(self) -> FinalResponse | None:
        """Set by the last read, if `params.include_final_response`."""


def make_stored_response(call: ResponsesCall, body: bytes, status: JobStatus | None = None) -> StoredResponse:
    """Return the record of `call` without any output items."""
    chat_input = call.chat_input
    return StoredResponse(
        id=call.params.id,
        created=call.params.created,
        parent_id=chat_input.previous_response_id,
        conversation_id=chat_input.conversation_id,
        conversation_turn_count=chat_input.conversation_turn_count,
        input=chat_input.items,
        sampled_tokens=chat_input.sampled_tokens,
        status=status,
        body=body,
    )


class ResponseStream:
    """Implements OutputStream."""

    def __init__(self, source: ResponseSource, call: ResponsesCall, on_finish: ResponseHandler) -> None:
        self.params = source.params
        self.resume_state = source.resume_state
        self.is_done = False
        self._source = source
        self._call = call
        self._on_finish = on_finish
        self._sequence_number = source.resume_state.sequence_number
        self._keep_alive_count = 0
        self._has_inserted_events = False

    @property
    def usage(self) -> Usage:
        return self._source.usage

    async def read(self) -> bytes:
        source = self._source
        data = await source.read()
        if final := source.final_response:
            response = make_stored_response(self._call, final.body)
            sampled_tokens = response.sampled_tokens + final.sampled_tokens
            await self._on_finish(replace(response, output=final.output, sampled_tokens=sampled_tokens))
        self.is_done = source.is_done
        if data == KEEP_ALIVE_COMMENT:
            data += self._encode_keep_alive_event()
        elif self._has_inserted_events:
            data = self._renumber_events(data)
        else:
            self._sequence_number = source.resume_state.sequence_number
        return data.replace(ECHO_PLACEHOLDER, self._call.echo)

    async def encode_failure(self, error_info: ErrorInfo) -> bytes:
        """Also store the failed response: the client has seen its id and may retrieve it."""
        error = encode_error(self.params, error_info, self._sequence_number)
        with contextlib.suppress(ApiError):
            await self._on_finish(replace(make_stored_response(self._call, error.body), has_failed=True))
        return error.events.replace(ECHO_PLACEHOLDER, self._call.echo)

    def cancel(self) -> None:
        self._source.cancel()

    def _encode_keep_alive_event(self) -> bytes:
        self._keep_alive_count += 1
        if self._keep_alive_count % _KEEP_ALIVES_PER_EVENT or self._call.is_background:
            return b""
        encoder = create_encoder(self.params)
        encoder.sequence_number = self._sequence_number
        encoder.start_stream(Usage())
        self._sequence_number = encoder.sequence_number
        self._has_inserted_events = True
        return encoder.drain_buffer()

    def _renumber_events(self, data: bytes) -> bytes:
        """Continue the numbering after inserted events, the first of which was `response.created`."""
        encoded_events = []
        for event in parse_events(data):
            if event.sequence_number is None:
                encoded_events.append(event.encode())
            elif event.name != b"response.created":
                encoded_events.append(event.replace_sequence_number(self._sequence_number).encode())
                self._sequence_number += 1
        return b"".join(encoded_events)
