"""Joins the output of an agent loop's steps into one list of items and one stream of events."""

import asyncio
import dataclasses
from typing import NamedTuple

from tokenbus.apis.responses.encoder import QUEUED_EVENT_COUNT, ResponsesEncoder, convert_part_to_item
from tokenbus.apis.responses.item_encoder import encode_item
from tokenbus.schemas.bus_messages import ResumeState
from tokenbus.schemas.encoder_options import ResponsesOptions
from tokenbus.schemas.events import OutputPart, PartDelta, PartEnded, PartEvent, PartStarted
from tokenbus.schemas.ids import make_item_id
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.request import RequestParams
from tokenbus.schemas.stored.items import Item


class EncodedEvents(NamedTuple):
    data: bytes
    sequence_number: int  # Of the first event after `data`.


class AgentOutput:
    def __init__(self, params: RequestParams, *, is_background: bool, resume_state: ResumeState | None) -> None:
        assert isinstance(params.encoder_options, ResponsesOptions)
        self.parts: list[OutputPart] = []  # The response's output, for the client.
        self.items: list[Item] = []  # The same output, for later prompts.
        self.encoder = ResponsesEncoder(params, params.encoder_options)
        self.encoder.sequence_number = QUEUED_EVENT_COUNT if is_background else 0
        self.resume_state = resume_state or ResumeState()
        self.event_queue: asyncio.Queue[EncodedEvents] = asyncio.Queue(maxsize=1)
        self._params = params
        self._open_part: OutputPart | None = None

    async def flush_events(self) -> None:
        """Move the encoder's events to `event_queue`, unless an earlier run has sent them."""
        events = EncodedEvents(self.encoder.drain_buffer(), self.encoder.sequence_number)
        if events.data and self._params.stream and events.sequence_number > self.resume_state.sequence_number:
            await self.event_queue.put(events)

    def make_next_item_id(self, prefix: str) -> str:
        return make_item_id(prefix, self._params.id, len(self.parts))

    def write_part_event(self, event: PartEvent) -> None:
        """Encode a model call's `event` with the response's part index. MCP calls are encoded later, when they run."""
        match event:
            case PartStarted(part) if part.tool_type != "mcp":
                self._open_part = dataclasses.replace(part, index=len(self.parts))
                self.encoder.start_part(self._open_part)
            case PartDelta(text, logprobs) if self._open_part and text:
                self.encoder.write_delta(self._open_part, text, logprobs)
            case PartEnded(part) if self._open_part:
                part = dataclasses.replace(part, index=self._open_part.index)
                self._open_part = None
                self.encoder.end_part(part)
                self.parts.append(part)
                self.items.append(convert_part_to_item(part, self._params.id))

    def write_finished_part(self, part: OutputPart) -> None:
        """Encode `part` as if it had been streamed in one delta."""
        self.write_part_event(PartStarted(dataclasses.replace(part, text_chunks=[], logprobs=[], is_truncated=False)))
        self.write_part_event(PartDelta(part.text, part.logprobs))
        self.write_part_event(PartEnded(part))

    def add_item(self, item: Item) -> None:
        """Add an item that is not model output, and that later prompts include."""
        encoded_item = {"id": item.id, **encode_item(item)}
        self.finish_item(self.start_item(encoded_item), encoded_item)
        self.items.append(item)

    def start_item(self, encoded_item: JsonObject, event_type: str | None = None) -> OutputPart:
        """Write `response.output_item.added`, followed by an event of `event_type`."""
        part = OutputPart(len(self.parts), "text", prebuilt_item=encoded_item)
        self.parts.append(part)
        self.encoder.write_item_added(part)
        if event_type:
            self.encoder.write_item_event(part, event_type)
        return part

    def finish_item(self, part: OutputPart, encoded_item: JsonObject, event_type: str | None = None) -> None:
        """Write an event of `event_type`, followed by `response.output_item.done`."""
        part.prebuilt_item = encoded_item
        if event_type:
            self.encoder.write_item_event(part, event_type)
        self.encoder.write_item_done(part)
