"""Decodes Anthropic's messages and content blocks into API-independent items."""

from itertools import takewhile
from typing import Annotated, Any, Literal

import msgspec

from tokenbus.apis.content_parts import make_unsupported_content_error
from tokenbus.apis.decoding import (
    MAX_LIST_LENGTH,
    Unsupported,
    make_unsupported_error,
    reject_unsupported_fields,
    require_field,
)
from tokenbus.apis.json_size import MAX_DEPTH, make_depth_error
from tokenbus.apis.opaque_text import decode_opaque
from tokenbus.apis.responses.tool_encoder import format_tool_definitions
from tokenbus.apis.tool_specs import serialize_arguments
from tokenbus.schemas.errors import make_bad_request_error, quote_text
from tokenbus.schemas.request import ReasoningEffort
from tokenbus.schemas.stored.items import (
    Attachment,
    Content,
    Item,
    Message,
    Reasoning,
    Tool,
    ToolCallItem,
    ToolResultItem,
    make_content,
)


class Source(msgspec.Struct):
    type: str
    data: str | None = None
    url: str | None = None
    file_id: str | None = None
    content: Blocks = None


class Citations(msgspec.Struct):
    enabled: bool | None = None


class Block(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: Blocks = None
    tool_name: str | None = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    citations: Citations | list[Any] | None = None


type Blocks = str | Annotated[list[Block], MAX_LIST_LENGTH] | None


class TurnConfig(msgspec.Struct):
    effort: ReasoningEffort | None = None


class AnthropicMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: Blocks = None
    output_config: TurnConfig | None = None  # In a system message, which then needs no content.

    clear_at: Unsupported = None


def parse_message(message: AnthropicMessage, param_path: str, tools_by_name: dict[str, Tool]) -> list[Item]:
    reject_unsupported_fields(message, f"{param_path}.")
    if message.role == "system" and message.output_config and not message.content:
        return []
    content = require_field(message.content, f"{param_path}.content")
    if isinstance(content, str):
        return [Message(message.role, content)]
    items: list[Item] = []
    parts: list[str | Attachment] = []
    for index, block in enumerate(_merge_tool_search_text(content)):
        block_path = f"{param_path}.content[{index}]"
        if item := _parse_item_block(block, block_path, tools_by_name):
            if parts:
                items.append(Message(message.role, make_content(parts)))
            items.append(item)
            parts = []
        elif block.type != "redacted_thinking":  # Only the server that produced it can decrypt it.
            parts += _parse_content_block(block, block_path)
    if parts or not items:
        items.append(Message(message.role, make_content(parts)))
    return items


def parse_content(blocks: Blocks, param_path: str) -> Content:
    return make_content(_parse_content_blocks(blocks, param_path))


def _merge_tool_search_text(blocks: list[Block]) -> list[Block]:
    """Move the trailing text blocks of `blocks` into the first tool search result, if there is one.

    Clients add that text only to say that the tools are loaded. As a separate user turn, it would make chat templates
    drop the reasoning of the preceding assistant turns.
    """
    trailing_text_count = len(list(takewhile(lambda block: block.type == "text", reversed(blocks))))
    if not trailing_text_count:
        return blocks
    leading_blocks = blocks[:-trailing_text_count]
    for block in leading_blocks:
        if isinstance(block.content, list) and any(child.type == "tool_reference" for child in block.content):
            block.content += blocks[-trailing_text_count:]
            return leading_blocks
    return blocks


def _parse_item_block(block: Block, param_path: str, tools_by_name: dict[str, Tool]) -> Item | None:
    """Convert a thinking, tool use or tool result `block` to an item. Return None for message content."""
    if block.type == "thinking":
        return Reasoning(block.thinking or decode_opaque(block.signature) or "")
    if block.type == "tool_use":
        call_id = require_field(block.id, f"{param_path}.id")
        name = require_field(block.name, f"{param_path}.name")
        return ToolCallItem(call_id, name, serialize_arguments(block.input or {}))
    if block.type == "tool_result":
        if isinstance(block.content, list):
            _expand_tool_references(block.content, param_path, tools_by_name)
        parts = _parse_content_blocks(block.content, f"{param_path}.content")
        if block.status == "running":
            raise make_unsupported_error(f"{param_path}.status", block.status)
        if block.is_error or block.status == "failed":
            parts.insert(0, "Error:")
        return ToolResultItem(require_field(block.tool_use_id, f"{param_path}.tool_use_id"), make_content(parts))
    return None


def _expand_tool_references(blocks: list[Block], param_path: str, tools_by_name: dict[str, Tool]) -> None:
    """Change each `tool_reference` in `blocks`, in place, to a text block with the tool's definition."""
    for block in blocks:
        if block.type != "tool_reference":
            continue
        tool_name = block.tool_name or ""
        tool = tools_by_name.get(tool_name)
        if tool is None:
            message = f"The tool reference {quote_text(tool_name)} is not among the tools."
            raise make_bad_request_error(message, param_path)
        block.type = "text"
        block.text = format_tool_definitions((tool,))


def _parse_content_blocks(blocks: Blocks, param_path: str) -> list[str | Attachment]:
    if not isinstance(blocks, list):
        return [blocks] if blocks else []
    if param_path.count("[") > MAX_DEPTH:
        raise make_depth_error("messages" if param_path.startswith("messages") else "system")
    return [
        part for index, block in enumerate(blocks) for part in _parse_content_block(block, f"{param_path}[{index}]")
    ]


def _parse_content_block(block: Block, param_path: str) -> list[str | Attachment]:
    if block.type == "text":
        return [require_field(block.text, f"{param_path}.text")]
    if isinstance(block.citations, Citations) and block.citations.enabled:
        raise make_unsupported_error(f"{param_path}.citations")
    source = block.source
    if block.type == "search_result":
        header_texts = [text for text in (block.title, source) if isinstance(text, str)]
        return [*header_texts, *_parse_content_blocks(block.content, f"{param_path}.content")]
    if block.type not in ("image", "document"):
        raise make_unsupported_content_error(block.type, param_path)
    source = source if isinstance(source, Source) else Source("missing")
    context = [block.context] if block.context else []
    if source.type in ("text", "content") and (source.data, source.content) != (None, None):
        title = [block.title] if block.title else []
        return [*title, *context, *_parse_content_blocks(source.data or source.content, f"{param_path}.source.content")]
    attachment_type: Literal["image", "file"] = "image" if block.type == "image" else "file"
    attachment = Attachment(
        kind=attachment_type, data=source.data or source.url, file_id=source.file_id, name=block.title
    )
    return [*context, attachment]
