"""Stored responses and conversations."""

from typing import Literal

import msgspec

from tokenbus.schemas.stored.base import VersionedRecord
from tokenbus.schemas.stored.items import Item
from tokenbus.schemas.stored.tokens import SampledTokens

type JobStatus = Literal["queued", "in_progress", "cancelled", "failed", "done"]

# Marks where the echoed fields (`instructions`, `tools` and `text`) go in a response body or event. They are large and
# repeat between turns, so they are stored once and never sent over the bus. JSON cannot contain this byte.
ECHO_PLACEHOLDER = b"\0"


class StoredTurn(VersionedRecord, kw_only=True):
    """One response's own items. Its history is its ancestors' items, or its conversation's."""

    id: str
    created: float
    parent_id: str | None = msgspec.field(name="parent")
    conversation_id: str | None = msgspec.field(default=None, name="thread")
    # The prompt had this many of the conversation's first turns. None in the records of earlier releases.
    conversation_turn_count: int | None = msgspec.field(default=None, name="thread_turns")
    input: list[Item] = []
    output: list[Item] = []
    sampled_tokens: list[SampledTokens] = msgspec.field(default=[], name="samples")
    status: JobStatus | None = None  # Set only for a background response.

    @property
    def is_pending(self) -> bool:
        return self.status in ("queued", "in_progress")


class StoredResponse(StoredTurn, kw_only=True):
    body: bytes  # The response's JSON, with ECHO_PLACEHOLDER.
    echo_digest: str = msgspec.field(default="", name="echo")  # The key of the stored echoed fields.
    has_failed: bool = False
    event_frames: list[bytes] = []  # An ended background response's server-sent events, as zstd frames.

    def render_body(self, echo: bytes) -> bytes:
        return self.body.replace(ECHO_PLACEHOLDER, echo)


class Conversation(VersionedRecord, kw_only=True):
    """An object of the Conversations API."""

    # 2 once the turns are stored by index. Earlier releases reject such a record, and so never miss or displace a turn.
    version: Literal[1, 2] = 1  # type: ignore[assignment]
    id: str
    created: int
    last_used_at: float = msgspec.field(name="used")  # Of the last change to this record.
    metadata: dict[str, str] = {}
    # The keys of the first turns, if an earlier release stored them. Later turns are stored by index.
    turn_keys: list[str] = msgspec.field(default=[], name="turns")


class ConversationTail(VersionedRecord, kw_only=True):
    """The part of a conversation that every append changes."""

    turn_count: int = msgspec.field(name="turns")
    last_used_at: float = msgspec.field(name="used")
