"""Ends a background response from its stored body and events, without its request."""

from collections import defaultdict

import msgspec
from msgspec import Raw

from tokenbus.apis.responses.encoder import ResponsesEncoder, encode_usage
from tokenbus.apis.responses.item_decoder import InputItem, parse_items
from tokenbus.apis.sse import DONE_DATA, DONE_EVENT, parse_events
from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.stored.items import Item
from tokenbus.schemas.stored.responses import ECHO_PLACEHOLDER
from tokenbus.schemas.stored.tokens import Usage

_BODY_SUFFIX = b",%b}" % ECHO_PLACEHOLDER


def decode_body_fields(body: bytes) -> dict[str, Raw]:
    """Return the fields of a stored response `body`, except the echoed ones that ECHO_PLACEHOLDER stands for."""
    return msgspec.json.decode(body.removesuffix(_BODY_SUFFIX) + b"}", type=dict[str, Raw])


class PartialOutput:
    """The output items of a stream that has not ended."""

    def __init__(self) -> None:
        self._items: list[JsonObject] = []
        self._is_last_item_open = False
        # The deltas of the open item, by the event type without `.delta`.
        self._deltas: defaultdict[str, list[str]] = defaultdict(list)

    @property
    def is_in_reasoning(self) -> bool:
        return self._is_last_item_open and self._items[-1]["type"] == "reasoning"

    def add_events(self, data: bytes) -> None:
        for event in parse_events(data):
            if event.data == DONE_DATA or ECHO_PLACEHOLDER in event.data:
                continue
            fields = msgspec.json.decode(event.data)
            event_type = fields["type"]
            if event_type == "response.output_item.added":
                self._items.append(fields["item"])
                self._is_last_item_open = True
                self._deltas.clear()
            elif event_type == "response.output_item.done":
                self._items[-1] = fields["item"]
                self._is_last_item_open = False
            elif event_type.endswith(".delta"):
                self._deltas[event_type.removesuffix(".delta")].append(fields["delta"])

    def encode_items(self) -> list[JsonObject]:
        """Return the items for the client. An open item has its text so far, and the status `incomplete`."""
        if not self._is_last_item_open:
            return self._items
        item = self._items[-1] | {"status": "incomplete"}
        for event_prefix, deltas in self._deltas.items():
            text = "".join(deltas)
            match event_prefix:
                case "response.output_text":
                    item["content"] = [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}]
                case "response.reasoning_text":
                    item["content"] = [{"type": "reasoning_text", "text": text}]
                case "response.reasoning_summary_text":
                    item["summary"] = [{"type": "summary_text", "text": text}]
                case "response.function_call_arguments" | "response.mcp_call_arguments":
                    item["arguments"] = text
        return [*self._items[:-1], item]

    def get_history_items(self) -> list[Item]:
        """Return the items for later prompts. They exclude an open tool call, whose arguments may be truncated."""
        items = self.encode_items()
        if self._is_last_item_open and items[-1]["type"] not in ("message", "reasoning"):
            items = items[:-1]
        return parse_items(msgspec.json.decode(msgspec.json.encode(items), type=list[InputItem]))


class InterruptionEncoder(ResponsesEncoder):
    """Writes a stream's last events. The response's other fields come from `body`, so it has no `params`."""

    def __init__(self, body: bytes, sequence_number: int) -> None:
        self.sequence_number = sequence_number
        self.buffer = []
        self._body_fields = decode_body_fields(body)

    def write_cancellation(self, output: list[JsonObject], usage: Usage | None) -> bytes:
        """End the stream, and return the cancelled response's body."""
        body = self._encode_response("cancelled", output=output, usage=encode_usage(usage) if usage else None)
        # The API has no `response.cancelled` event.
        self._write_event("response.incomplete", response=Raw(body))
        self.buffer.append(DONE_EVENT)
        return body

    def write_stream_error(self, error_info: ErrorInfo) -> None:
        """End the stream with an `error` event but no `response.failed`, because the response itself continues."""
        event_index = len(self.buffer)
        self.write_error(error_info)
        self.buffer[event_index + 1 :] = [DONE_EVENT]

    def _encode_response(self, status: str, **fields: object) -> bytes:
        return msgspec.json.encode({**self._body_fields, "status": status, **fields})[:-1] + _BODY_SUFFIX
