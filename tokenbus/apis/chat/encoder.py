"""Encodes responses of OpenAI's Chat Completions API."""

from msgspec.json import encode

from tokenbus.apis.choices_encoder import ChoicesEncoder
from tokenbus.apis.encoder import encode_openai_logprobs
from tokenbus.apis.sse import format_event
from tokenbus.schemas.encoder_options import ChatOptions
from tokenbus.schemas.events import GenerationResult, OutputPart
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.stored.tokens import Logprob, Usage

# The placeholders are the chunk prefix and the JSON-encoded text.
_DELTA_TEMPLATES = {
    "text": format_event(b'%b"delta":{"content":%b},"finish_reason":null}]}'),
    "reasoning": format_event(b'%b"delta":{"reasoning_content":%b},"finish_reason":null}]}'),
}


class ChatEncoder(ChoicesEncoder[ChatOptions]):
    body_object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def start_stream(self, usage: Usage) -> None:
        super().start_stream(usage)
        self._tool_call_count = 0
        self._write_chunk(delta={"role": "assistant", "content": ""})

    def start_part(self, part: OutputPart) -> None:
        if part.kind == "call":
            self._write_chunk(delta={"tool_calls": [{"index": self._tool_call_count, **_encode_tool_call(part)}]})
            self._tool_call_count += 1

    def write_delta(self, part: OutputPart, text: str, logprobs: list[Logprob]) -> None:
        if part.kind == "call":
            tool_call = {"index": self._tool_call_count - 1, "function": {"arguments": text}}
            self._write_chunk(delta={"tool_calls": [tool_call]})
        elif logprobs:
            self._write_chunk(delta={"content": text}, logprobs=_encode_logprobs(logprobs))
        else:
            self.buffer.append(_DELTA_TEMPLATES[part.kind] % (self._chunk_prefix, encode(text)))

    def encode_body(self, result: GenerationResult) -> bytes:
        message: JsonObject = {"role": "assistant", "content": result.get_text("text"), "refusal": None}
        if reasoning := result.get_text("reasoning"):
            message["reasoning_content"] = reasoning
        if tool_calls := [_encode_tool_call(part) for part in result.parts if part.kind == "call"]:
            message |= {"content": message["content"] or None, "tool_calls": tool_calls}
        logprobs = None if self.params.sampling.logprobs is None else _encode_logprobs(result.get_logprobs())
        return self._encode_single_choice(result, message=message, logprobs=logprobs)

    def end_stream(self, result: GenerationResult, body: bytes) -> None:
        self._write_final_chunk(result, delta={})


def _encode_tool_call(part: OutputPart) -> JsonObject:
    return {"id": part.call_id, "type": "function", "function": {"name": part.name, "arguments": part.text}}


def _encode_logprobs(logprobs: list[Logprob]) -> JsonObject:
    return {"content": encode_openai_logprobs(logprobs), "refusal": None}
