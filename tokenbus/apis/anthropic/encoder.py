"""Encodes responses of Anthropic's Messages API."""

import logging
from hashlib import sha256

import msgspec
from msgspec.json import encode

from tokenbus.apis.encoder import Encoder
from tokenbus.apis.errors import encode_anthropic_error
from tokenbus.apis.opaque_text import encode_opaque
from tokenbus.apis.sse import format_event
from tokenbus.schemas.encoder_options import MessagesOptions
from tokenbus.schemas.errors import ErrorInfo, quote_text
from tokenbus.schemas.events import GenerationResult, OutputPart
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.stored.journals import PartKind
from tokenbus.schemas.stored.tokens import Logprob, Usage

log = logging.getLogger(__name__)


_ENGINE_RESERVED_TOKENS = 8  # An engine may stop a few tokens before the end of its context, as SGLang does.
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_DELTA_TEMPLATE = format_event(
    b'{"type":"content_block_delta","index":%d,"delta":{"type":%b:%b}}', b"content_block_delta"
)
# For the template's `%b:%b`: the value of `type`, then the key of the text.
_DELTA_TYPE_AND_KEY = {
    "text": b'"text_delta","text"',
    "reasoning": b'"thinking_delta","thinking"',
    "call": b'"input_json_delta","partial_json"',
    "signature": b'"signature_delta","signature"',
}


class MessagesEncoder(Encoder[MessagesOptions]):
    keep_alive_event = format_event(b'{"type":"ping"}', b"ping")

    def start_stream(self, usage: Usage) -> None:
        self._block_index = -1
        self._open_block_type: PartKind | None = None
        self._has_failed = False  # An error event has ended the stream.
        message = self._encode_message([], usage, stop_reason=None, stop_sequence=None)
        self._write_event("message_start", message=message)

    def start_part(self, part: OutputPart) -> None:
        # A call's block starts with its first delta, which shows whether the arguments can be an object.
        if part.kind != "call" and self._is_part_visible(part):
            self._start_block(part.kind, _encode_block(part))

    def write_delta(self, part: OutputPart, text: str, logprobs: list[Logprob]) -> None:
        if self._has_failed:
            return
        if part.kind == "call":
            if self._open_block_type is None and part.text_chunks[0].startswith("{"):
                self._start_block("call", _encode_block(part, arguments={}))
            if self._open_block_type is None:
                return
        elif part.kind == "reasoning" and self.options.thinking != "shown":
            return
        self._write_block_delta(part.kind, text)

    def end_part(self, part: OutputPart) -> None:
        if self._has_failed or not self._is_part_visible(part):
            return
        if part.kind == "reasoning":
            self._write_block_delta("signature", self._make_signature(part))
        elif part.kind == "call" and self._open_block_type is None:
            self._write_buffered_call(part)
        elif part.kind == "call" and _is_malformed_call(part):
            # Clients run a call at `content_block_stop`, with whatever they could parse of its input.
            self.write_error(ErrorInfo(422, "invalid_model_output", _describe_malformed_call(part)))
            self._has_failed = True
        if self._open_block_type:
            self._open_block_type = None
            self._write_event("content_block_stop", index=self._block_index)

    def encode_body(self, result: GenerationResult) -> bytes:
        blocks = [block for part in result.parts if (block := self._encode_finished_block(part))]
        stop_fields = self._encode_stop_fields(result)
        if stop_fields["stop_reason"] == "schema_enforcement_failed":
            log.warning("%s: the model's arguments are not a JSON object", self.params.id)
        return encode(self._encode_message(blocks, result.usage, **stop_fields))

    def end_stream(self, result: GenerationResult, body: bytes) -> None:
        self._write_event("message_delta", delta=self._encode_stop_fields(result), usage=_encode_usage(result.usage))
        self._write_event("message_stop")

    def write_error(self, error_info: ErrorInfo) -> bytes:
        body = encode(encode_anthropic_error(error_info))
        self.buffer.append(format_event(body, b"error"))
        return body

    def _is_part_visible(self, part: OutputPart) -> bool:
        return part.kind != "reasoning" or self.options.thinking != "off"

    def _make_signature(self, part: OutputPart) -> str:
        """Return the signature of a reasoning `part`. Omitted reasoning is encoded in it, for the next prompt."""
        if self.options.thinking == "opaque":
            return encode_opaque(part.text)
        return sha256(part.text.encode()).hexdigest()

    def _start_block(self, block_type: PartKind, block: JsonObject) -> None:
        self._block_index += 1
        self._open_block_type = block_type
        self._write_event("content_block_start", index=self._block_index, content_block=block)

    def _write_buffered_call(self, call: OutputPart) -> None:
        """Write the block of a finished `call` whose arguments were not streamed."""
        if _has_object_arguments(call):
            self._start_block("call", _encode_block(call, arguments={}))
            self._write_block_delta("call", call.text)
        elif not call.is_truncated:
            self._start_block("text", {"type": "text", "text": ""})
            self._write_block_delta("text", _describe_malformed_call(call))

    def _encode_finished_block(self, part: OutputPart) -> JsonObject | None:
        """Return the block of `part`, or None if it is hidden reasoning or a call with truncated arguments."""
        if not self._is_part_visible(part):
            return None
        if part.kind == "reasoning":
            text = part.text if self.options.thinking == "shown" else ""
            return _encode_block(part, text=text, signature=self._make_signature(part))
        if part.kind == "text":
            return _encode_block(part, text=part.text)
        if _has_object_arguments(part):
            return _encode_block(part, arguments=msgspec.Raw(part.text.encode().translate(None, b"\r\n")))
        return None if part.is_truncated else {"type": "text", "text": _describe_malformed_call(part)}

    def _encode_stop_fields(self, result: GenerationResult) -> JsonObject:
        calls = [part for part in result.parts if part.kind == "call"]
        if calls and calls[-1].is_truncated:
            stop_reason = self._get_length_stop_reason(result.usage)
        elif any(map(_is_malformed_call, calls)):
            stop_reason = "schema_enforcement_failed"
        elif calls or result.finish_reason == "tool_calls":
            stop_reason = "tool_use"
        elif result.finish_reason == "length":
            stop_reason = self._get_length_stop_reason(result.usage)
        else:
            stop_reason = "stop_sequence" if result.finish_reason == "stop_string" else "end_turn"
        stop_sequence = result.stop_string if stop_reason == "stop_sequence" else None
        return {"stop_reason": stop_reason, "stop_sequence": stop_sequence}

    def _get_length_stop_reason(self, usage: Usage) -> str:
        context_length = self.options.context_length
        if context_length is None or usage.output_tokens == self.params.sampling.max_tokens:
            return "max_tokens"
        is_context_full = usage.input_tokens + usage.output_tokens >= context_length - _ENGINE_RESERVED_TOKENS
        return "model_context_window_exceeded" if is_context_full else "max_tokens"

    def _encode_message(self, content: list[JsonObject], usage: Usage, **stop_fields: object) -> JsonObject:
        header = {"id": self.params.id, "type": "message", "role": "assistant", "model": self.params.model}
        return {**header, "content": content, **stop_fields, "usage": _encode_usage(usage)}

    def _write_block_delta(self, delta_type: str, text: str) -> None:
        self.buffer.append(_DELTA_TEMPLATE % (self._block_index, _DELTA_TYPE_AND_KEY[delta_type], encode(text)))

    def _write_event(self, event_type: str, **fields: object) -> None:
        if not self._has_failed:
            self.buffer.append(format_event(encode({"type": event_type, **fields}), event_type.encode()))


def _has_object_arguments(call: OutputPart) -> bool:
    """Return True if the arguments of `call` are a JSON object, the only `input` that the API allows."""
    try:
        _decode_object(call.text)
    except msgspec.DecodeError, RecursionError:
        return False
    return True


def _is_malformed_call(call: OutputPart) -> bool:
    return not call.is_truncated and not _has_object_arguments(call)


def _describe_malformed_call(call: OutputPart) -> str:
    return f"The model called the tool {call.name!r} with arguments that are not a JSON object: {quote_text(call.text)}"


def _encode_block(part: OutputPart, *, text: str = "", signature: str = "", arguments: object = None) -> JsonObject:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}


def _encode_usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.input_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
    }
