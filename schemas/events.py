"""The API-neutral output of a model call: parts that start, receive deltas and end, followed by a result."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from tokenbus.schemas.stored.items import ToolType
from tokenbus.schemas.stored.journals import FinishReason, PartKind
from tokenbus.schemas.stored.tokens import Logprob, SampledTokens, TokenizedText, Usage

type EngineFinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class OutputPart:
    """Reasoning, text or one tool call. A tool call's text is its arguments."""

    index: int
    kind: PartKind
    name: str = ""
    call_id: str = ""
    tool_type: ToolType = "function"
    namespace: str | None = None
    text_chunks: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    is_truncated: bool = False  # The output token limit ended it.
    prebuilt_item: dict[str, Any] | None = None  # A Responses item that is not model output, such as an MCP listing.

    @property
    def text(self) -> str:
        return "".join(self.text_chunks)


@dataclass(slots=True)
class GenerationResult:
    parts: list[OutputPart]
    finish_reason: FinishReason
    usage: Usage
    stop_string: str | None = None
    sampled_tokens: SampledTokens | None = None
    # The (prompt, output) of each model call, if the request set `return_token_ids`.
    model_calls: list[tuple[TokenizedText, TokenizedText]] = field(default_factory=list)

    def get_text(self, kind: PartKind) -> str:
        return "".join([part.text for part in self.parts if part.kind == kind])

    def get_logprobs(self) -> list[Logprob]:
        return [logprob for part in self.parts for logprob in part.logprobs]


class _StepEvent(msgspec.Struct, array_like=True, frozen=True):
    """One event of a model call inside an agent loop."""


class PartStarted(_StepEvent, frozen=True, tag="start"):
    part: OutputPart


class PartDelta(_StepEvent, frozen=True, tag="delta"):
    text: str
    logprobs: list[Logprob]


class PartEnded(_StepEvent, frozen=True, tag="end"):
    part: OutputPart


class StepFinished(_StepEvent, frozen=True, tag="finish"):
    result: GenerationResult


type PartEvent = PartStarted | PartDelta | PartEnded
type StepEvent = PartEvent | StepFinished
