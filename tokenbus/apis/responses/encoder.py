"""Encodes responses of OpenAI's Responses API."""

import re
import time
from typing import NamedTuple

from msgspec import Raw
from msgspec.json import encode

from tokenbus.apis.encoder import Encoder, encode_openai_logprobs
from tokenbus.apis.errors import encode_openai_error
from tokenbus.apis.opaque_text import encode_opaque
from tokenbus.apis.responses.item_encoder import encode_item
from tokenbus.apis.responses.tool_encoder import extract_custom_tool_input
from tokenbus.apis.sse import DONE_EVENT, format_event
from tokenbus.schemas.encoder_options import ResponsesOptions
from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.events import GenerationResult, OutputPart
from tokenbus.schemas.ids import make_item_id
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.stored.items import Item, Message, Reasoning, ToolCallItem
from tokenbus.schemas.stored.responses import ECHO_PLACEHOLDER
from tokenbus.schemas.stored.tokens import Logprob, TokenizedText, Usage


class _StreamFormat(NamedTuple):
    """The event names and field names with which one type of output part is streamed."""

    text_event_prefix: str  # Of the text's `.delta` and `.done` events.
    text_key: str  # The field of the `.done` event that has the complete text.
    part_event_prefix: str | None = None  # Of the content part's `.added` and `.done` events, if any.
    index_key: str = "content_index"


_STREAM_FORMATS = {
    "text": _StreamFormat("response.output_text", "text", "response.content_part"),
    "reasoning": _StreamFormat("response.reasoning_text", "text", "response.content_part"),
    "summary": _StreamFormat(
        text_event_prefix="response.reasoning_summary_text",
        text_key="text",
        part_event_prefix="response.reasoning_summary_part",
        index_key="summary_index",
    ),
    "call": _StreamFormat("response.function_call_arguments", "arguments"),
}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "function": "fc", "custom": "ctc", "tool_search": "tsc", "mcp": "mcp"}
_ERROR_CODES_BY_STATUS = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
QUEUED_EVENT_COUNT = 2  # The number of events that `write_queued_events` writes.


def make_part_id(response_id: str, part: OutputPart) -> str:
    return make_item_id(_ID_PREFIXES[part.tool_type if part.kind == "call" else part.kind], response_id, part.index)


def convert_part_to_item(part: OutputPart, response_id: str) -> Item:
    item_id = make_part_id(response_id, part)
    if part.kind == "call":
        return ToolCallItem(
            call_id=part.call_id,
            name=part.name,
            arguments=part.text,
            tool_type=part.tool_type,
            namespace=part.namespace,
            id=item_id,
        )
    if part.kind == "reasoning":
        return Reasoning(part.text, id=item_id)
    return Message("assistant", part.text, id=item_id)


class ResponsesEncoder(Encoder[ResponsesOptions]):
    def start_stream(self, usage: Usage) -> None:
        response = Raw(self._encode_response("in_progress"))
        if not self.sequence_number:
            self._write_event("response.created", response=response)
        self._write_event("response.in_progress", response=response)

    def write_queued_events(self) -> bytes:
        """Write the first events of a background response, and return its body with the status `queued`."""
        response = self._encode_response("queued")
        self._write_event("response.created", response=Raw(response))
        self._write_event("response.queued", response=Raw(response))
        return response

    def write_item_added(self, part: OutputPart) -> None:
        item = self._encode_output_item(part, is_done=False)
        self._write_event("response.output_item.added", output_index=part.index, item=item)

    def write_item_event(self, part: OutputPart, event_type: str, **fields: object) -> None:
        """Write an event of `event_type` with `fields`, and with the item id and output index of `part`."""
        item_id = part.prebuilt_item["id"] if part.prebuilt_item else make_part_id(self.params.id, part)
        self._write_event(event_type, item_id=item_id, output_index=part.index, **fields)

    def write_item_done(self, part: OutputPart) -> None:
        item = self._encode_output_item(part, is_done=True)
        self._write_event("response.output_item.done", output_index=part.index, item=item)

    def start_part(self, part: OutputPart) -> None:
        stream_format = _STREAM_FORMATS["summary" if self._is_summary(part) else part.kind]
        self._stream_format = stream_format
        self._position_fields: JsonObject = {"item_id": make_part_id(self.params.id, part), "output_index": part.index}
        self.write_item_added(part)
        if stream_format.part_event_prefix:
            self._position_fields[stream_format.index_key] = 0
            content_part = self._encode_content_part(part)
            self._write_event(f"{stream_format.part_event_prefix}.added", **self._position_fields, part=content_part)
        # The deltas of a part differ only in their sequence number and text, so the other fields are encoded once.
        event_type = f"{stream_format.text_event_prefix}.delta"
        constant_fields = {"type": event_type, **self._position_fields, **_encode_logprobs_field(part, [])}
        data_prefix = encode(constant_fields).removesuffix(b"}").replace(b"%", b"%%")
        self._delta_template = format_event(data_prefix + b',"sequence_number":%d,"delta":%b}', event_type.encode())

    def write_delta(self, part: OutputPart, text: str, logprobs: list[Logprob]) -> None:
        if part.tool_type != "function":
            # Text and reasoning parts have the default `tool_type`, "function". For calls of other tool types the
            # client gets a conversion of the model's JSON, which `end_part` writes once it is complete.
            return
        if logprobs:
            event_type = f"{self._stream_format.text_event_prefix}.delta"
            self._write_event(event_type, **self._position_fields, delta=text, **_encode_logprobs_field(part, logprobs))
        else:
            self.buffer.append(self._delta_template % (self.sequence_number, encode(text)))
            self.sequence_number += 1

    def end_part(self, part: OutputPart) -> None:
        if part.tool_type == "custom":
            text = extract_custom_tool_input(part.text)
            self.write_item_event(part, "response.custom_tool_call_input.delta", delta=text)
            self.write_item_event(part, "response.custom_tool_call_input.done", input=text)
        elif part.tool_type == "function":
            self._write_text_done(part)
        self.write_item_done(part)

    def _write_text_done(self, part: OutputPart) -> None:
        stream_format = self._stream_format
        extra_fields = {"name": part.name} if part.kind == "call" else _encode_logprobs_field(part, part.logprobs)
        fields = {**self._position_fields, stream_format.text_key: part.text, **extra_fields}
        self._write_event(f"{stream_format.text_event_prefix}.done", **fields)
        if stream_format.part_event_prefix:
            content_part = self._encode_content_part(part)
            self._write_event(f"{stream_format.part_event_prefix}.done", **self._position_fields, part=content_part)

    def encode_body(self, result: GenerationResult) -> bytes:
        is_truncated = result.finish_reason == "length"
        token_fields: JsonObject = {}
        if self.params.return_token_ids:
            token_fields["input_messages"] = [_encode_raw_message(prompt) for prompt, _ in result.model_calls]
            token_fields["output_messages"] = [_encode_raw_message(output) for _, output in result.model_calls]
        return self._encode_response(
            _get_final_status(is_truncated),
            completed_at=None if is_truncated else int(time.time()),
            incomplete_details={"reason": "max_output_tokens"} if is_truncated else None,
            output=[self._encode_output_item(part, is_done=True) for part in result.parts],
            usage=encode_usage(result.usage),
            **token_fields,
        )

    def end_stream(self, result: GenerationResult, body: bytes) -> None:
        status = _get_final_status(is_truncated=result.finish_reason == "length")
        self._write_event(f"response.{status}", response=Raw(body))
        self.buffer.append(DONE_EVENT)

    def write_error(self, error_info: ErrorInfo) -> bytes:
        if not self.sequence_number:
            self.start_stream(Usage())
        # The SDKs' types declare the error's fields at the top level, but the SDKs raise only on a nested `error`.
        error = encode_openai_error(error_info)
        self._write_event(
            "error", code=error_info.code, message=error_info.message, param=error_info.param, error=error
        )
        if error_info.code == "context_length_exceeded":
            code: str = error_info.code  # Codex compacts its history on this code.
        else:
            code = _ERROR_CODES_BY_STATUS.get(error_info.status, "server_error")
        failed_body = self._encode_response("failed", error={"code": code, "message": error_info.message})
        self._write_event("response.failed", response=Raw(failed_body))
        self.buffer.append(DONE_EVENT)
        return failed_body

    def _write_event(self, event_type: str, **fields: object) -> None:
        event = encode({"type": event_type, "sequence_number": self.sequence_number, **fields})
        self.buffer.append(format_event(event, event_type.encode()))
        self.sequence_number += 1

    def _encode_response(self, status: str, **fields: object) -> bytes:
        """Encode a response object with `status` and `fields`. The large echoed fields are `ECHO_PLACEHOLDER`."""
        params = self.params
        sampling = params.sampling
        response = {
            "id": params.id,
            "object": "response",
            "created_at": int(params.created),
            "status": status,
            "model": params.model,
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "temperature": 1.0 if sampling.temperature is None else sampling.temperature,
            "top_p": 1.0 if sampling.top_p is None else sampling.top_p,
            "frequency_penalty": sampling.frequency_penalty or 0.0,
            "presence_penalty": sampling.presence_penalty or 0.0,
            **fields,
        }
        return b"%b,%b,%b}" % (encode(response).removesuffix(b"}"), self.options.echoed_settings, ECHO_PLACEHOLDER)

    def _is_summary(self, part: OutputPart) -> bool:
        return part.kind == "reasoning" and self.options.reasoning_as_summary

    def _encode_output_item(self, part: OutputPart, is_done: bool) -> JsonObject:
        if part.prebuilt_item:
            return part.prebuilt_item
        item: JsonObject = {
            "id": make_part_id(self.params.id, part),
            "status": _get_final_status(part.is_truncated) if is_done else "in_progress",
        }
        if part.kind == "call":
            return encode_item(convert_part_to_item(part, self.params.id)) | item
        content = [self._encode_content_part(part)] if is_done else []
        if part.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": content}
        if is_done and self.options.include_encrypted_reasoning:
            item["encrypted_content"] = encode_opaque(part.text)
        content_key = "summary" if self._is_summary(part) else "content"
        return {"type": "reasoning", **item, "summary": [], content_key: content}

    def _encode_content_part(self, part: OutputPart) -> JsonObject:
        if part.kind == "text":
            logprobs_field = _encode_logprobs_field(part, part.logprobs)
            return {"type": "output_text", "text": part.text, "annotations": [], **logprobs_field}
        return {"type": "summary_text" if self._is_summary(part) else "reasoning_text", "text": part.text}


def replace_body_status(body: bytes, status: str) -> bytes:
    """Set the `status` of a response `body`. It must have no output, so that the first `status` is its own."""
    return re.sub(rb'"status":"\w+"', b'"status":"%b"' % status.encode(), body, count=1)


def _get_final_status(is_truncated: bool) -> str:
    return "incomplete" if is_truncated else "completed"


def _encode_logprobs_field(part: OutputPart, logprobs: list[Logprob]) -> JsonObject:
    return {"logprobs": encode_openai_logprobs(logprobs)} if part.kind == "text" else {}


def _encode_raw_message(tokens: TokenizedText) -> JsonObject:
    return {"type": "raw_message_tokens", "message": tokens.text, "tokens": tokens.ids}


def encode_usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
