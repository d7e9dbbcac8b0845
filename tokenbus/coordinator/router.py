"""Resolves model names and selects the workers for a request. Dispatch selects the engine."""

import logging
import time
from collections.abc import Mapping
from fnmatch import fnmatchcase
from hashlib import blake2b
from typing import NamedTuple

from tokenbus.schemas.affinity import compute_input_hash
from tokenbus.schemas.errors import ApiError, ErrorInfo, make_unavailable_error, quote_text
from tokenbus.schemas.ids import get_chain_id, is_response_id
from tokenbus.schemas.membership import Heartbeat, ModelInfo, ProcessRole, get_served_models
from tokenbus.schemas.request import InferenceRequest

log = logging.getLogger(__name__)

TOKENIZER_CHANGED = ErrorInfo(
    502, "engine_error", "The engine was replaced by one with another tokenizer during the response. Send it again."
)
_AFFINITY_HEX_DIGITS = 8
_MAX_MATCHED_NAME_LENGTH = 1000
_PIPELINE_ROLES: tuple[ProcessRole, ...] = ("preprocess", "dispatch", "postprocess")


def compute_affinity_hash(request: InferenceRequest) -> int:
    """Return a hash that is equal for all turns of a conversation, so that they hit the same workers' caches."""
    if is_response_id(request.params.id):
        # A chain id starts with the hash of the chain's first input, which later turns and agent steps may lack.
        return int(get_chain_id(request.params.id)[:_AFFINITY_HEX_DIGITS], 16)
    return compute_input_hash(request.input)


class ReadyWorkers(NamedTuple):
    """The names of the workers that are ready for `model`, by role."""

    model: ModelInfo
    preprocessors: list[str]
    dispatchers: list[str]
    postprocessors: list[str]

    def select_workers(self, routing_hash: int, choice_index: int = 0) -> list[str]:
        """Return one name per role. The choices of a prompt share a preprocessor, and spread over the other roles."""
        return [
            _select_worker(self.preprocessors, routing_hash),
            _select_worker(self.dispatchers, routing_hash + choice_index),
            _select_worker(self.postprocessors, routing_hash + choice_index),
        ]


def _select_worker(names: list[str], routing_hash: int) -> str:
    """With rendezvous hashing, a worker that joins or leaves moves only its own share."""
    if len(names) == 1:
        return names[0]
    # CRC-32 and Python's tuple hash mix too little: workers would get unequal shares.
    return max(names, key=lambda name: blake2b(f"{routing_hash}:{name}".encode(), digest_size=8).digest())


class WorkerRouter:
    def __init__(self, members: Mapping[str, Heartbeat], aliases: dict[str, str]) -> None:
        """`members` is a live view of the fleet. Call `refresh_routes` whenever it changes."""
        # Every model since startup, so that a model whose engine is down gets a 503 and not a 404.
        self.first_seen_times: dict[str, int] = {}
        # By served name. A name has several entries if its engines differ in their settings.
        self.ready_workers: dict[str, list[ReadyWorkers]] = {}
        self._members = members
        self._aliases = aliases
        self._served_names: dict[str, str] = {}  # By full name, short name and alias.

    def list_members(self) -> list[Heartbeat]:
        return list(self._members.values())

    def resolve_model_name(self, name: str) -> str:
        """Return the served name for the client's `name`. An empty `name` selects the only model."""
        if name in self._served_names:
            return self._served_names[name]
        for alias in self._aliases:
            if "*" in alias and alias in self._served_names and fnmatchcase(name[:_MAX_MATCHED_NAME_LENGTH], alias):
                return self._served_names[alias]
        if not self.first_seen_times:
            raise make_unavailable_error(self.get_unavailable_reason())
        if not name and len(self.first_seen_times) == 1:
            return next(iter(self.first_seen_times))
        message = f"The model {quote_text(name)} does not exist. Served: {', '.join(self.first_seen_times)}."
        raise ApiError(404, "model_not_found", message, param="model")

    def is_ready(self, name: str) -> bool:
        try:
            return self.resolve_model_name(name) in self.ready_workers
        except ApiError:
            return False

    def get_ready_names(self) -> dict[str, str]:
        """Map each served name and each alias without wildcards that can be answered now to its served name."""
        names = [*self.ready_workers, *(alias for alias in self._aliases if "*" not in alias)]
        return {name: self._served_names[name] for name in names if self._served_names.get(name) in self.ready_workers}

    def get_model(self, served_name: str) -> ModelInfo:
        return self.get_ready_workers(served_name, routing_hash=0).model

    def get_ready_workers(
        self, served_name: str, routing_hash: int, engine_url: str | None = None, *, tokenizer_digest: str | None = None
    ) -> ReadyWorkers:
        """With `engine_url`, include only the dispatchers that are connected to it. Raise a 503 if none are ready.

        With `tokenizer_digest`, raise TOKENIZER_CHANGED if the model is served only with other tokenizers.
        """
        candidates = self.ready_workers.get(served_name, [])
        if tokenizer_digest and candidates:
            served_models = get_served_models(self._members.values())
            if not any(
                model.name == served_name and model.tokenizer_digest == tokenizer_digest for model in served_models
            ):
                raise ApiError.from_info(TOKENIZER_CHANGED)
            candidates = [workers for workers in candidates if workers.model.tokenizer_digest == tokenizer_digest]
        if engine_url:
            candidates = [
                workers._replace(dispatchers=dispatchers)
                for workers in candidates
                if (dispatchers := [name for name in workers.dispatchers if engine_url in self._members[name].engines])
            ]
        if not candidates:
            raise make_unavailable_error(self.get_unavailable_reason(served_name))
        return candidates[routing_hash % len(candidates)]

    def select_postprocessor(self, model_id: str, routing_hash: int) -> str:
        """Return a postprocessor for a running engine call, whose engine may no longer accept requests."""
        if names := self._list_ready_workers("postprocess", model_id):
            return _select_worker(names, routing_hash)
        raise make_unavailable_error("No postprocess worker is ready.")

    def get_unavailable_reason(self, served_name: str | None = None) -> str:
        """Return why the model `served_name` is not ready, or without it, why no model is."""
        members = self._members.values()
        live_roles = {member.role for member in members if not member.is_draining}
        if missing_roles := [role for role in _PIPELINE_ROLES if role not in live_roles]:
            return f"No {' or '.join(missing_roles)} worker is live."
        reasons = sorted({reason for member in members for reason in member.unavailable_reasons})
        served_names = {model.name for model in get_served_models(members)}
        if served_name is not None and served_name not in served_names:
            return " ".join([f"The model {served_name!r} has no engine.", *(reasons or ["No backend serves it."])])
        default_reason = "The workers are loading the tokenizer." if served_names else "No backend serves a model."
        return " ".join(reasons) or default_reason

    def refresh_routes(self) -> None:
        self.ready_workers = {}
        for model in get_served_models(self._members.values()):
            self.first_seen_times.setdefault(model.name, int(time.time()))
            names_by_role = [self._list_ready_workers(role, model.id) for role in _PIPELINE_ROLES]
            if all(names_by_role):
                self.ready_workers.setdefault(model.name, []).append(ReadyWorkers(model, *names_by_role))
        self._refresh_served_names()

    def _refresh_served_names(self) -> None:
        # In reverse order, so that the alphabetically first model wins an ambiguous short name or alias.
        names = {name.rstrip("/").rpartition("/")[2]: name for name in sorted(self.first_seen_times, reverse=True)}
        names |= {name: name for name in self.first_seen_times}
        aliases = {
            alias: served_name
            for alias, target in self._aliases.items()
            for name, served_name in sorted(names.items(), reverse=True)
            if name == target or fnmatchcase(name, target)
        }
        if names and self._served_names != aliases | names:
            for alias in self._aliases.keys() - aliases.keys():
                log.warning("the alias %r is for %r, which no engine serves yet", alias, self._aliases[alias])
        self._served_names = aliases | names

    def _list_ready_workers(self, role: ProcessRole, model_id: str) -> list[str]:
        return sorted(
            member.name
            for member in self._members.values()
            if member.role == role and not member.is_draining and any(model.id == model_id for model in member.models)
        )
