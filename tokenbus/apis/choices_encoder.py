"""The base encoder of Chat Completions and Completions, which both return a list of choices and the usage."""

from typing import ClassVar

import msgspec
from msgspec.json import encode

from tokenbus.apis.encoder import Encoder
from tokenbus.apis.sse import DONE_EVENT, format_event
from tokenbus.schemas.encoder_options import ChatOptions, CompletionOptions
from tokenbus.schemas.events import GenerationResult
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.stored.tokens import Usage


class _ChoicesBody(msgspec.Struct):
    choices: list[msgspec.Raw]


class ChoicesEncoder[OptionsT: (ChatOptions, CompletionOptions)](Encoder[OptionsT]):
    # The values of the `object` field.
    body_object_type: ClassVar[str]
    chunk_object_type: ClassVar[str]

    def merge_bodies(self, bodies: list[bytes], usage: Usage) -> bytes:
        choices: list[object] = [msgspec.json.decode(body, type=_ChoicesBody).choices[0] for body in bodies]
        return self._encode_choices(choices, usage)

    def end_merged_stream(self, usage: Usage) -> None:
        if self.options.include_usage:
            chunk = {**self._make_header_fields(self.chunk_object_type), "choices": [], "usage": _encode_usage(usage)}
            self.buffer.append(format_event(encode(chunk)))
        self.buffer.append(DONE_EVENT)

    def start_stream(self, usage: Usage) -> None:
        # All chunks start with the same bytes, up to the choice's index, so these are encoded once.
        header = encode(self._make_header_fields(self.chunk_object_type)).removesuffix(b"}")
        self._chunk_prefix = b'%b,"choices":[{"index":%d,' % (header, self.params.choice_index)

    def _write_chunk(self, **choice: object) -> None:
        choice_members = encode({"finish_reason": None, **choice})[1:]  # The prefix has the opening brace.
        self.buffer.append(format_event(b"%b%b]}" % (self._chunk_prefix, choice_members)))

    def _write_final_chunk(self, result: GenerationResult, **choice: object) -> None:
        self._write_chunk(**choice, finish_reason=get_finish_reason(result))
        if self.params.child_count == 1:
            self.end_merged_stream(result.usage)

    def _encode_single_choice(self, result: GenerationResult, **choice: object) -> bytes:
        choice = {"index": self.params.choice_index, **choice, "finish_reason": get_finish_reason(result)}
        return self._encode_choices([choice], result.usage)

    def _encode_choices(self, choices: list[object], usage: Usage) -> bytes:
        return encode(
            {**self._make_header_fields(self.body_object_type), "choices": choices, "usage": _encode_usage(usage)}
        )

    def _make_header_fields(self, object_type: str) -> JsonObject:
        return {
            "id": self.params.id,
            "object": object_type,
            "created": int(self.params.created),
            "model": self.params.model,
        }


def get_finish_reason(result: GenerationResult) -> str:
    if result.finish_reason == "length":
        return "length"
    return "tool_calls" if any(part.kind == "call" for part in result.parts) else "stop"


def _encode_usage(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
