"""Journal entries, from which another worker resumes a background response or a batch line."""

from typing import Any, Literal

import msgspec

from tokenbus.schemas.stored.base import VersionedRecord
from tokenbus.schemas.stored.items import ToolType
from tokenbus.schemas.stored.responses import StoredResponse
from tokenbus.schemas.stored.tokens import Logprob, SampledTokens, TokenizedText, TokenLogprobs, Usage

type PartKind = Literal["reasoning", "text", "call"]
type FinishReason = Literal["stop", "length", "tool_calls", "stop_string"]


class SettledRequest(msgspec.Struct, kw_only=True):
    """What the ingress decided about a background request, from its own options and the model's defaults."""

    model: str  # The served name.
    default_sampling: dict[str, int | float] = {}
    mcp_server_names: dict[str, str] = {}  # McpServer.configured_name by label.


class EventsEntry(VersionedRecord, kw_only=True):
    """A background response's next server-sent events, and the state that is needed to resume after them."""

    data: bytes
    sequence_number: int = msgspec.field(name="next_event")  # Of the first event after `data`.
    token_ids: list[int] = msgspec.field(default=[], name="tokens")
    logprobs: list[TokenLogprobs] = msgspec.field(default=[], name="odds")
    prompt_usage: Usage | None = msgspec.field(default=None, name="opening_usage")
    response: StoredResponse | None = msgspec.field(default=None, name="record")  # Set on the last entry.
    settled_request: SettledRequest | None = None  # Set on the first entry.
    tokenizer_digest: str | None = None  # Of the tokenizer to which `token_ids` belong.
    # The output cannot resume, so it is not streamed before the last entry, and a start marker discards it.
    is_draft: bool = False

    @classmethod
    def make_start_marker(cls, sequence_number: int) -> EventsEntry:
        """Return the entry with which a worker records that it has started the job."""
        return cls(data=b"", sequence_number=sequence_number)

    @property
    def is_start_marker(self) -> bool:
        return not self.data


class StoredPart(msgspec.Struct, kw_only=True):
    """The storage format of `events.OutputPart`."""

    index: int
    kind: PartKind
    name: str
    call_id: str
    tool_type: ToolType = msgspec.field(name="form")
    namespace: str | None
    text_chunks: list[str] = msgspec.field(name="pieces")
    logprobs: list[Logprob]
    is_truncated: bool = msgspec.field(name="cut_short")
    prebuilt_item: dict[str, Any] | None = msgspec.field(name="ready")


class StoredGeneration(msgspec.Struct, kw_only=True):
    """The storage format of `events.GenerationResult`."""

    parts: list[StoredPart]
    finish_reason: FinishReason = msgspec.field(name="finish")
    usage: Usage
    stop_string: str | None
    sampled_tokens: SampledTokens | None = msgspec.field(name="sample")
    model_calls: list[tuple[TokenizedText, TokenizedText]]


class StoredMcpResult(msgspec.Struct, array_like=True, tag=11):
    key: str = ""  # Unused. It keeps the other fields at their array indexes.
    output: str | None = None
    error: str | None = None


class StepEntry(VersionedRecord, kw_only=True):
    """The result of one step of an agent loop. Without a result, it records that an MCP call is about to start."""

    model_call: StoredGeneration | None = None
    mcp_result: StoredMcpResult | None = msgspec.field(default=None, name="tool")

    @property
    def is_mcp_call_start(self) -> bool:
        return self.model_call is None and self.mcp_result is None


class McpCallMarker(VersionedRecord, kw_only=True):
    """Names the response that has used an approval, or that has called MCP tools for a request."""

    response_id: str
    answered_at: float | None = None  # For a request: when its response was ready to be sent.
