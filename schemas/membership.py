"""The heartbeat, with which each process announces its role, models and load."""

from collections.abc import Iterable
from typing import Literal

import msgspec

type ProcessRole = Literal["ingress", "preprocess", "dispatch", "postprocess", "jobs", "tools", "observer"]


class ModelInfo(msgspec.Struct, frozen=True):
    """A model as an engine serves it. Engines whose models have the same `id` are interchangeable."""

    id: str
    name: str
    context_length: int
    eos_ids: tuple[int, ...]
    default_sampling: dict[str, int | float]
    tokenizer_digest: str  # The name of its tokenizer files in the object store.
    supports_vision: bool = False
    is_embedding: bool = False


class EngineLoad(msgspec.Struct, array_like=True, frozen=True):
    """An engine's capacity, and the requests that one dispatcher runs on it."""

    model: str
    capacity: int
    interactive_count: int
    batch_count: int
    message_count: int = 0  # The output messages received so far. It shows the engine's progress to other dispatchers.


class Heartbeat(msgspec.Struct, omit_defaults=True):
    name: str
    role: ProcessRole
    epoch: int  # Incremented whenever the sender may have missed messages.
    models: list[ModelInfo] = []  # Those that the sender is ready for.
    unavailable_reasons: list[str] = []  # Why other engines or models are not ready.
    engines: dict[str, EngineLoad] = {}  # Dispatch: its healthy engines, by URL.
    requested_models: list[str] = []  # Jobs: the models for which it has batch lines.
    running_line_counts: dict[str, int] = {}  # Jobs: by engine URL.
    # Jobs: the URL of an engine on which it needs to run a line in isolation, and the wall-clock time since when.
    isolation_claim: tuple[str, float] | None = None
    batch_waiting_reasons: dict[str, str] = {}  # Jobs: why a batch's lines cannot start, by batch id.
    running_request_counts: dict[str, int] = {}  # Ingress: by tenant.
    started_request_counts: dict[str, int] = {}  # Ingress: by tenant, since the process started.
    quarantined_requests: dict[bytes, str] = {}  # Ingress and jobs: the tenant, by request fingerprint.
    host: str = ""
    is_draining: bool = False  # The sender finishes its work and accepts no more.
    is_leaving: bool = False  # This is the sender's last heartbeat.


def get_served_models(heartbeats: Iterable[Heartbeat]) -> list[ModelInfo]:
    """Return the distinct models for which a dispatcher among `heartbeats` has a healthy engine."""
    dispatchers = (heartbeat for heartbeat in heartbeats if heartbeat.role == "dispatch")
    return list({model.id: model for dispatcher in dispatchers for model in dispatcher.models}.values())
