"""The base class of each API's encoder."""

from abc import ABC, abstractmethod
from typing import ClassVar

import msgspec

from tokenbus.apis.errors import encode_openai_error
from tokenbus.apis.sse import DONE_EVENT, KEEP_ALIVE_COMMENT, format_event
from tokenbus.schemas.encoder_options import EncoderOptions
from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.events import GenerationResult, OutputPart
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.request import RequestParams
from tokenbus.schemas.stored.tokens import Logprob, Usage


class Encoder[OptionsT: EncoderOptions](ABC):
    """Encodes one request's API-independent events. The streaming methods append to `buffer`."""

    keep_alive_event: ClassVar[bytes] = KEEP_ALIVE_COMMENT

    def __init__(self, params: RequestParams, options: OptionsT) -> None:
        self.params = params
        self.options = options
        self.sequence_number = 0  # Of the next event, in APIs that number their events.
        self.buffer: list[bytes] = []

    def drain_buffer(self) -> bytes:
        data = b"".join(self.buffer)
        self.buffer.clear()
        return data

    def start_stream(self, usage: Usage) -> None:  # noqa: B027
        """Write the events that open the stream. `usage` has the prompt's token counts."""

    def start_part(self, part: OutputPart) -> None:  # noqa: B027
        """Write the events that open `part`, which has no text yet."""

    @abstractmethod
    def write_delta(self, part: OutputPart, text: str, logprobs: list[Logprob]) -> None:
        """Write the event for `text`, which was just appended to `part`."""

    def end_part(self, part: OutputPart) -> None:  # noqa: B027
        """Write the events that close `part`, before the next part starts."""

    @abstractmethod
    def encode_body(self, result: GenerationResult) -> bytes:
        """Return the non-streaming response body."""

    @abstractmethod
    def end_stream(self, result: GenerationResult, body: bytes) -> None:
        """Write the events that close the stream. `body` is the return value of `encode_body`."""

    def write_error(self, error_info: ErrorInfo) -> bytes:
        """End the stream with an error, and return the failed response's body."""
        body = msgspec.json.encode({"error": encode_openai_error(error_info)})
        self.buffer += (format_event(body), DONE_EVENT)
        return body

    def merge_bodies(self, bodies: list[bytes], usage: Usage) -> bytes:
        """Combine the `bodies` of an API call's child requests into one."""
        return b"[%b]" % b",".join(bodies)

    def end_merged_stream(self, usage: Usage) -> None:
        """End the stream that an API call's child requests share."""
        self.buffer.append(DONE_EVENT)


def encode_openai_logprobs(logprobs: list[Logprob]) -> list[JsonObject]:
    def encode_token(logprob: Logprob) -> JsonObject:
        return {"token": logprob.token, "logprob": logprob.logprob, "bytes": list(logprob.data)}

    return [
        encode_token(logprob) | {"top_logprobs": list(map(encode_token, logprob.top_logprobs))} for logprob in logprobs
    ]
