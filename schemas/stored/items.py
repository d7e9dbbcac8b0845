"""The API-neutral items of a conversation."""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec.structs import replace

from tokenbus.schemas.ids import make_item_id

type Role = Literal["system", "developer", "user", "assistant"]
# The model sees every tool as a function. The tool type selects how its calls are encoded for the client.
type ToolType = Literal["function", "custom", "tool_search", "mcp"]


class Attachment(msgspec.Struct, omit_defaults=True):
    """Non-text content as the client sent it. Preprocess decides whether the model supports it."""

    kind: Literal["image", "file", "audio", "refusal"]
    data: str | None = None  # A URL, a data URL or bare base64. For a refusal, its text.
    file_id: str | None = None
    name: str | None = None


type Content = str | list[str | Attachment]


class Tool(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str  # Qualified with the namespace, as the model sees it.
    description: str
    parameters: bytes  # A JSON Schema.
    strict: bool = False
    deferred: bool = False  # Callable, but left out of the prompt until a tool search returns it.
    tool_type: ToolType = msgspec.field(default="function", name="form")
    namespace: str | None = None


class _Item(msgspec.Struct, omit_defaults=True, kw_only=True):
    id: str | None = None


class Message(_Item, tag="message"):
    role: Role
    content: Content
    name: str | None = None


class Reasoning(_Item, tag="reasoning"):
    content: str


class ToolCallItem(_Item, tag="call"):
    call_id: str
    name: str
    arguments: str
    tool_type: ToolType = msgspec.field(default="function", name="form")
    namespace: str | None = None
    # For MCP calls. If true, `call_id` is the id of the approval request.
    required_approval: bool = msgspec.field(default=False, name="was_asked")


class ToolResultItem(_Item, tag="result"):
    call_id: str
    content: Content
    tool_type: ToolType = msgspec.field(default="function", name="form")
    tools: tuple[Tool, ...] = ()  # The tools that a tool search returned.
    has_failed: bool = False  # For MCP calls.


class AdditionalTools(_Item, tag="tools"):
    tools: tuple[Tool, ...]


class Compaction(_Item, tag="compaction"):
    """Replaces all earlier items except system and developer messages."""

    summary: str
    attachments: list[Attachment] = []  # Of the question that was being answered.


class ItemReference(_Item, tag="reference"):
    """Refers to the stored item that has the same `id`."""


class ApprovalRequest(_Item, tag="approval_request"):
    server: str
    name: str
    arguments: str


class ApprovalResponse(_Item, tag="approval"):
    request_id: str
    approved: bool
    reason: str | None = None


# The items that are rendered into a prompt. Not a `type` alias, because `isinstance` does not accept one.
PromptItem = Message | Reasoning | ToolCallItem | ToolResultItem
type Item = PromptItem | AdditionalTools | Compaction | ItemReference | ApprovalRequest | ApprovalResponse

_ID_PREFIXES: dict[type, str] = {Message: "msg", Reasoning: "rs", ToolCallItem: "fc", ToolResultItem: "fco"}
_FIRST_INPUT_INDEX = 0x100000  # Greater than the index of any output item.


def assign_item_ids(input_items: list[Item], turn_id: str) -> list[Item]:
    """Give each of `input_items` that has no id one that is derived from `turn_id` and its index."""
    return [
        item if item.id else replace(item, id=make_item_id(_ID_PREFIXES.get(type(item), "item"), turn_id, index))
        for index, item in enumerate(input_items, _FIRST_INPUT_INDEX)
    ]


def qualify_tool_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def collect_tools(tools: tuple[Tool, ...], items: Iterable[Item]) -> tuple[Tool, ...]:
    """Return `tools`, followed by the tools with other names that `items` define."""
    item_tools = {
        tool.name: tool for item in items if isinstance(item, AdditionalTools | ToolResultItem) for tool in item.tools
    }
    if not item_tools:
        return tools
    request_names = {tool.name for tool in tools}
    return tools + tuple(tool for name, tool in item_tools.items() if name not in request_names)


def is_system_message(item: Item) -> bool:
    return isinstance(item, Message) and item.role in ("system", "developer")


def extract_text(content: Content) -> str:
    """Join the text parts of `content`, ignoring attachments."""
    return content if isinstance(content, str) else "\n".join(part for part in content if isinstance(part, str))


def make_content(parts: list[str | Attachment]) -> Content:
    """Return `parts` as one string if they are all text."""
    return extract_text(parts) if all(isinstance(part, str) for part in parts) else parts
