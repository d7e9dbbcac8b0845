"""Encodes a model call's API-independent events as JSON Lines, which postprocess sends to the agent loop.

A step is one model call of that loop.
"""

import msgspec

from tokenbus.apis.encoder import Encoder
from tokenbus.schemas.encoder_options import StepOptions
from tokenbus.schemas.events import (
    GenerationResult,
    OutputPart,
    PartDelta,
    PartEnded,
    PartStarted,
    StepEvent,
    StepFinished,
)
from tokenbus.schemas.stored.tokens import Logprob

_DECODER: msgspec.json.Decoder[StepEvent] = msgspec.json.Decoder(StepEvent)


class StepEncoder(Encoder[StepOptions]):
    keep_alive_event = b"\n"

    def start_part(self, part: OutputPart) -> None:
        self.buffer.append(_encode_line(PartStarted(part)))

    def write_delta(self, part: OutputPart, text: str, logprobs: list[Logprob]) -> None:
        self.buffer.append(_encode_line(PartDelta(text, logprobs)))

    def end_part(self, part: OutputPart) -> None:
        self.buffer.append(_encode_line(PartEnded(part)))

    def encode_body(self, result: GenerationResult) -> bytes:
        return _encode_line(StepFinished(result))

    def end_stream(self, result: GenerationResult, body: bytes) -> None:
        self.buffer.append(body)


def decode_step_events(data: bytes) -> list[StepEvent]:
    return _DECODER.decode_lines(data)


def _encode_line(event: StepEvent) -> bytes:
    return msgspec.json.encode(event) + b"\n"
