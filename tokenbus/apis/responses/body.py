"""The request body of OpenAI's Responses API."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tokenbus.apis.common_fields import ChatInputBody, TokenCount, TopLogprobsCount
from tokenbus.apis.decoding import IGNORED_META, MAX_LIST_LENGTH, Ignored, Unsupported
from tokenbus.apis.responses.item_decoder import InputItem
from tokenbus.apis.responses.tools import ResponsesTool
from tokenbus.apis.tool_specs import FormatSpec, ToolChoiceField
from tokenbus.schemas.request import ReasoningEffort

type ShortString = Annotated[str, Meta(max_length=512)]
type Metadata = Annotated[dict[Annotated[str, Meta(max_length=64)], ShortString], Meta(max_length=16)]
type ConversationId = Annotated[str, Meta(min_length=1)]
type ReasoningSummary = Literal["auto", "concise", "detailed", "none"]


class TextOptions(msgspec.Struct):
    format: FormatSpec | None = None
    verbosity: Ignored = None


class ReasoningOptions(msgspec.Struct):
    effort: ReasoningEffort | None = None
    summary: ReasoningSummary | None = None
    generate_summary: ReasoningSummary | None = None

    experimental: Unsupported = None

    context: Ignored = None
    mode: Ignored = None

    @property
    def requested_summary(self) -> str | None:
        summary = self.summary or self.generate_summary
        return None if summary == "none" else summary


class PromptCacheOptions(msgspec.Struct):
    prewarm: Unsupported = None

    comparison_response_id: Ignored = None
    mode: Ignored = None
    ttl: Ignored = None


class ConversationReference(msgspec.Struct):
    id: ConversationId


class ClientMetadata(msgspec.Struct):
    codex_turn: str | None = msgspec.field(default=None, name="x-codex-turn-metadata")  # A JSON object.


class ContextManagement(msgspec.Struct):
    type: Literal["compaction"]
    compact_threshold: TokenCount | None = None


class ResponsesBody(ChatInputBody, kw_only=True):
    input: str | Annotated[list[InputItem], MAX_LIST_LENGTH] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: TokenCount | None = None
    background: bool | None = None
    store: bool | None = None
    metadata: Metadata | None = None
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: ToolChoiceField = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    top_logprobs: TopLogprobsCount | None = None
    conversation: ConversationId | ConversationReference | None = None
    context_management: list[ContextManagement] | None = None
    max_tool_calls: Annotated[int, Meta(ge=0, le=10_000)] | None = None
    enable_response_messages: bool | None = None
    client_metadata: ClientMetadata | None = None

    background_options: Unsupported = None
    moderation: Unsupported = None
    multi_agent: Unsupported = None
    prompt: Unsupported = None

    access_programs: Ignored = None
    image: Ignored = None
    prompt_cache_key: Annotated[ShortString | None, IGNORED_META] = None
    prompt_cache_options: Annotated[PromptCacheOptions | None, IGNORED_META] = None
    prompt_cache_retention: Ignored = None
    safety_identifier: Annotated[ShortString | None, IGNORED_META] = None
    service_tier: Ignored = None
    storage_routing: Ignored = None
    stream_options: Ignored = None
    user: Annotated[ShortString | None, IGNORED_META] = None
