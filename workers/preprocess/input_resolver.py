"""Loads the inputs of a prompt: stored history, referenced items, files and tools."""

from typing import NamedTuple

from msgspec.structs import replace

from tokenbus.apis.tool_specs import validate_tool_choice
from tokenbus.bus.connection import Connection
from tokenbus.schemas.bus_messages import PreprocessRequest
from tokenbus.schemas.request import ChatInput
from tokenbus.schemas.stored.items import (
    Compaction,
    Item,
    Message,
    PromptItem,
    collect_tools,
    is_system_message,
    make_content,
)
from tokenbus.storage.files import FileStore
from tokenbus.storage.history import HistoryLoader
from tokenbus.workers.preprocess.attachments import MAX_TEXT_EXPANSION_CHARACTERS, AttachmentReader, list_attachments
from tokenbus.workers.preprocess.prompt_builder import ResolvedInput
from tokenbus.workers.preprocess.stored_files import StoredFiles


class LoadedInput(NamedTuple):
    """An input with its history, whose attachments have not been read yet."""

    resolved_input: ResolvedInput
    stored_files: StoredFiles | None  # None if all content is plain text.
    file_bytes: int = 0  # The most that reading the attachments adds to the input.


class InputResolver:
    def __init__(self, connection: Connection) -> None:
        self._history_loader = HistoryLoader(connection)
        self._file_store = FileStore(connection)
        self._attachment_reader = AttachmentReader()

    async def load_input(self, message: PreprocessRequest, chat_input: ChatInput) -> LoadedInput:
        """Load the history and tools of `chat_input`, and the metadata of its stored files."""
        params = message.request.params
        items, sampled_tokens = await self._history_loader.load_history(params, chat_input, message.retention_s)
        if (tools := collect_tools(chat_input.tools, items)) != chat_input.tools:
            chat_input = replace(chat_input, tools=tools)
        if (tool_choice := validate_tool_choice(tools, chat_input.tool_choice)) != chat_input.tool_choice:
            chat_input = replace(chat_input, tool_choice=tool_choice)
        prompt_items = _select_prompt_items(items)
        if chat_input.instructions:
            prompt_items.insert(0, Message("system", chat_input.instructions))
        resolved_input = ResolvedInput(
            tenant=params.tenant, chat_input=chat_input, items=prompt_items, sampled_tokens=sampled_tokens
        )
        if not any(isinstance(getattr(item, "content", ""), list) for item in prompt_items):
            return LoadedInput(resolved_input, None)
        attachments = list_attachments(prompt_items)
        stored_files = StoredFiles(self._file_store, params.tenant)
        await stored_files.load_metadata(attachments)
        has_file = any(attachment.kind == "file" for attachment in attachments)
        expansion_bytes = MAX_TEXT_EXPANSION_CHARACTERS if has_file else 0
        return LoadedInput(resolved_input, stored_files, stored_files.total_bytes + expansion_bytes)

    async def read_attachments(
        self, loaded_input: LoadedInput, supports_vision: bool
    ) -> tuple[ResolvedInput, list[int]]:
        """Return the input with its attachments converted to text and images, and each image's estimated tokens."""
        resolved_input = loaded_input.resolved_input
        if loaded_input.stored_files is None:
            return resolved_input, []
        converted = await self._attachment_reader.read_attachments(
            resolved_input.items,
            loaded_input.stored_files,
            tenant=resolved_input.tenant,
            supports_vision=supports_vision,
        )
        return resolved_input._replace(items=converted.items, images=converted.images), converted.image_token_estimates


def _select_prompt_items(items: list[Item]) -> list[PromptItem]:
    """Return the PromptItems of `items`. A compaction's summary replaces all earlier items except system messages."""
    prompt_items: list[PromptItem] = []
    for item in items:
        if isinstance(item, Compaction):
            text = f"This is a summary of our conversation so far:\n\n{item.summary}"
            summary = Message("user", make_content([text, *item.attachments]))
            prompt_items = [*filter(is_system_message, prompt_items), summary]
        elif isinstance(item, PromptItem):
            prompt_items.append(item)
    return prompt_items
