"""Loads a worker's tokenizer state for each model that a dispatcher serves, and announces the loaded models."""

import asyncio
import logging
from collections.abc import Callable

from tokenbus.bus.node import Node
from tokenbus.schemas.errors import ApiError, make_unavailable_error
from tokenbus.schemas.membership import ModelInfo, get_served_models
from tokenbus.storage import tokenizer_store
from tokenbus.storage.object_store import ObjectMissingError
from tokenbus.storage.tokenizer_store import TokenizerFiles

log = logging.getLogger(__name__)

RETRY_DELAY_S = 0.5


class LoadedModels[LoadedT]:
    """Maps each model id to the result of `load`, which runs in a thread when the model first appears."""

    def __init__(self, node: Node, load: Callable[[ModelInfo, TokenizerFiles], LoadedT]) -> None:
        self._node = node
        self._load_state = load
        self._entries: dict[str, tuple[ModelInfo, LoadedT]] = {}
        self._load_errors: dict[str, str] = {}
        self._needs_refresh = asyncio.Event()
        node.membership.members_changed.connect(self._needs_refresh.set)
        node.connection.start_task(self._watch_served_models())

    def __getitem__(self, model_id: str) -> LoadedT:
        if model_id not in self._entries:
            raise make_unavailable_error(f"The model with id {model_id!r} has been replaced.")
        return self._entries[model_id][1]

    async def _watch_served_models(self) -> None:
        while True:
            await self._needs_refresh.wait()
            self._needs_refresh.clear()
            for model in get_served_models(self._node.membership.members.values()):
                if model.id not in self._entries and model.id not in self._load_errors:
                    await self._load_model(model)
                    loaded_models = [loaded_model for loaded_model, _ in self._entries.values()]
                    self._node.membership.announce_models(loaded_models, list(self._load_errors.values()))

    async def _load_model(self, model: ModelInfo) -> None:
        try:
            files = await tokenizer_store.download_tokenizer(self._node.connection, model.tokenizer_digest)
            state = await asyncio.to_thread(self._load_state, model, files)
        except (ApiError, ObjectMissingError) as error:
            log.warning("cannot download the tokenizer of %r, retrying: %r", model.name, error)
            await asyncio.sleep(RETRY_DELAY_S)
            self._needs_refresh.set()
        except Exception as error:  # The files come from an engine, and one invalid model must not affect the others.
            self._load_errors[model.id] = f"The model {model.name!r} cannot be loaded: {error}"
            log.error("%s", self._load_errors[model.id])
        else:
            self._evict_replaced_models(model.name)
            self._entries[model.id] = (model, state)

    def _evict_replaced_models(self, name: str) -> None:
        """Remove the models called `name` that no engine serves. Other models stay: their engines may be restarting."""
        served_models = get_served_models(self._node.membership.members.values())
        for model, _ in list(self._entries.values()):
            if model.name == name and model not in served_models:
                del self._entries[model.id]
