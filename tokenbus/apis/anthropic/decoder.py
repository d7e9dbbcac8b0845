"""Decodes requests of Anthropic's Messages API."""

from itertools import takewhile
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Raw

from tokenbus.apis.anthropic.blocks import AnthropicMessage, Blocks, parse_content, parse_message
from tokenbus.apis.common_fields import ChatInputBody, StopStrings, TokenCount, make_inference_call
from tokenbus.apis.decoding import (
    MAX_LIST_LENGTH,
    BodyDecoder,
    Ignored,
    Unsupported,
    make_unsupported_error,
    reject_unsupported_fields,
    require_field,
)
from tokenbus.apis.tool_specs import (
    FormatSpec,
    parse_output_schema,
    read_raw_schema,
    validate_allowed_callers,
    validate_tool_choice,
    validate_tool_type,
    validate_tools,
)
from tokenbus.schemas.encoder_options import MessagesOptions
from tokenbus.schemas.errors import make_bad_request_error
from tokenbus.schemas.ids import generate_id
from tokenbus.schemas.request import ChatInput, DecodedCall, ReasoningEffort, ToolChoice
from tokenbus.schemas.stored.items import Item, Message, Reasoning, Tool

# Claude Code starts its system prompt with a line that differs per conversation, which would defeat prefix caching.
_BILLING_HEADER_PREFIX = "x-anthropic-billing-header:"


class AnthropicTool(msgspec.Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Raw = msgspec.field(default_factory=Raw)
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None


class AnthropicToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None
    budget_tokens: Ignored = None


class OutputConfig(msgspec.Struct):
    effort: ReasoningEffort | None = None
    format: FormatSpec | None = None

    task_budget: Unsupported = None


class ContextEdit(msgspec.Struct):
    type: str


class ContextEdits(msgspec.Struct):
    edits: list[ContextEdit] | None = None


class MessagesBody(ChatInputBody, kw_only=True):
    messages: Annotated[list[AnthropicMessage], msgspec.Meta(min_length=1), MAX_LIST_LENGTH]
    max_tokens: TokenCount | None = None
    system: Blocks = None
    stop_sequences: StopStrings | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: FormatSpec | None = None
    context_management: ContextEdits | None = None

    compaction: Unsupported = None
    container: Unsupported = None
    mcp_servers: Unsupported = None
    resumption: Unsupported = None
    safeguards: Unsupported = None
    thread: Unsupported = None

    billing_policy: Ignored = None
    cache_control: Ignored = None
    diagnostics: Ignored = None
    fallback_credit_token: Ignored = None
    fallbacks: Ignored = None
    inference_geo: Ignored = None
    metadata: Ignored = None
    server_timeout_minutes: Ignored = None
    service_tier: Ignored = None
    speed: Ignored = None
    user_profile_id: Ignored = None
    workspace_id: Ignored = None


# On `thread_unsupported_request`, the Anthropic SDK's tool runner omits `thread` and sends the full history.
body_decoder = BodyDecoder(MessagesBody, unsupported_field_codes={"thread": "thread_unsupported_request"})


def decode_request(raw_body: bytes, tenant: str) -> DecodedCall:
    body = body_decoder.decode(raw_body)
    chat_input = parse_chat_input(body)
    if not chat_input.enable_thinking:
        options = MessagesOptions("off")
    elif body.thinking is not None and body.thinking.display == "omitted":
        options = MessagesOptions("opaque")
    else:
        options = MessagesOptions("shown")
    body.stop = body.stop_sequences or body.stop
    sampling = body.make_sampling_params(body.max_tokens)
    params = body.make_request_params(generate_id("msg_"), tenant, sampling=sampling, encoder_options=options)
    return make_inference_call(params, [chat_input])


def parse_chat_input(body: MessagesBody) -> ChatInput:
    context_edits = body.context_management.edits if body.context_management else None
    for edit in context_edits or ():
        if not edit.type.startswith("clear_thinking"):  # The template decides which reasoning the model sees.
            raise make_unsupported_error("context_management.edits", edit.type)
    output_config = body.output_config or OutputConfig()
    reject_unsupported_fields(output_config, "output_config.")
    tools = validate_tools([_parse_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools or ())])
    tools_by_name = {tool.name: tool for tool in tools}
    items = _parse_system_prompt(body.system)
    for index, message in enumerate(body.messages):
        items += parse_message(message, f"messages[{index}]", tools_by_name)
    prefill = ""
    if not items:
        raise make_bad_request_error("`messages` has no content.", "messages", "invalid_value")
    last_item = items[-1]
    if isinstance(last_item, Message) and last_item.role == "assistant" and isinstance(last_item.content, str):
        prefill = last_item.content
        items.pop()
        # The prefill's reasoning would otherwise be rendered as a separate turn.
        while items and isinstance(items[-1], Reasoning):
            items.pop()
    enable_thinking = body.thinking is not None and body.thinking.type != "disabled" and not prefill
    return ChatInput(
        items,
        template_options=body.encode_template_options(),
        tools=tools,
        tool_choice=validate_tool_choice(tools, _parse_tool_choice(body.tool_choice)),
        output_schema=parse_output_schema(output_config.format or body.output_format, "output_config.format"),
        is_output_strict=True,  # This API has no other mode.
        reasoning_effort=(_get_turn_effort(body.messages) or output_config.effort) if enable_thinking else None,
        enable_thinking=enable_thinking,
        prefill=prefill,
    )


def _get_turn_effort(messages: list[AnthropicMessage]) -> ReasoningEffort | None:
    """Return the last `output_config.effort` among the `messages` that follow the last assistant message."""
    for message in takewhile(lambda message: message.role != "assistant", reversed(messages)):
        if message.output_config and message.output_config.effort:
            return message.output_config.effort
    return None


def _parse_system_prompt(system: Blocks) -> list[Item]:
    content = parse_content(system, "system")
    if not isinstance(content, str):
        raise make_bad_request_error("`system` takes text only.", "system", "unsupported_content")
    text = content.partition("\n")[2] if content.startswith(_BILLING_HEADER_PREFIX) else content
    return [Message("system", text)] if text else []


def _parse_tool(tool: AnthropicTool, param_path: str) -> Tool:
    validate_tool_type(tool.type, ("custom",), param_path)
    validate_allowed_callers(tool.allowed_callers, param_path)
    description = tool.description or ""
    if tool.input_examples:
        description += f"\nExample inputs: {msgspec.json.encode(tool.input_examples).decode()}"
    return Tool(
        name=require_field(tool.name, f"{param_path}.name"),
        description=description,
        parameters=read_raw_schema(tool.input_schema, f"{param_path}.input_schema"),
        strict=bool(tool.strict),
        deferred=bool(tool.defer_loading),
    )


def _parse_tool_choice(choice: AnthropicToolChoice | None) -> ToolChoice:
    if choice is None:
        return ToolChoice()
    if choice.type == "tool":
        return ToolChoice("required", (require_field(choice.name, "tool_choice.name"),), parallel=False)
    return ToolChoice(
        "required" if choice.type == "any" else choice.type, parallel=not choice.disable_parallel_tool_use
    )
