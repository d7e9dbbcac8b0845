"""Decodes requests of OpenAI's Chat Completions API."""

from typing import Annotated, Any, Literal

import msgspec

from tokenbus.apis.common_fields import (
    ChatInputBody,
    ChoiceCount,
    StreamOptions,
    TokenCount,
    TopLogprobsCount,
    make_inference_call,
)
from tokenbus.apis.content_parts import ContentSpec, parse_content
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
    ToolChoiceField,
    ToolSpec,
    parse_output_schema,
    parse_tool_choice,
    parse_tools,
    serialize_arguments,
    validate_tool_choice,
)
from tokenbus.schemas.encoder_options import ChatOptions
from tokenbus.schemas.ids import generate_id
from tokenbus.schemas.request import ChatInput, DecodedCall, ReasoningEffort
from tokenbus.schemas.stored.items import Item, Message, Reasoning, ToolCallItem, ToolResultItem


class FunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(msgspec.Struct):
    function: FunctionCall
    id: str | None = None


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: ContentSpec = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Unsupported = None
    audio: Unsupported = None


class ChatBody(ChatInputBody, kw_only=True):
    messages: Annotated[list[ChatMessage], msgspec.Meta(min_length=1), MAX_LIST_LENGTH]
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    stream_options: StreamOptions | None = None
    n: ChoiceCount | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobsCount | None = None
    modalities: list[str] | None = None
    response_format: FormatSpec | None = None
    tools: list[ToolSpec] | None = None
    tool_choice: ToolChoiceField = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: ReasoningEffort | None = None

    audio: Unsupported = None
    function_call: Unsupported = None
    functions: Unsupported = None
    moderation: Unsupported = None
    store: Unsupported = None
    web_search_options: Unsupported = None

    metadata: Ignored = None
    prediction: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    safety_identifier: Ignored = None
    service_tier: Ignored = None
    user: Ignored = None
    verbosity: Ignored = None


body_decoder = BodyDecoder(ChatBody)


def decode_request(raw_body: bytes, tenant: str) -> DecodedCall:
    body = body_decoder.decode(raw_body)
    if body.modalities and body.modalities != ["text"]:
        raise make_unsupported_error("modalities", ", ".join(body.modalities))
    options = ChatOptions(bool(body.stream_options and body.stream_options.include_usage))
    logprobs = (body.top_logprobs or 0) if body.logprobs or body.top_logprobs else None
    sampling = body.make_sampling_params(body.max_completion_tokens or body.max_tokens, logprobs)
    params = body.make_request_params(generate_id("chatcmpl-"), tenant, sampling=sampling, encoder_options=options)
    return make_inference_call(params, [parse_chat_input(body)], body.n or 1)


def parse_chat_input(body: ChatBody) -> ChatInput:
    tools = parse_tools(body.tools)
    items: list[Item] = []
    for index, message in enumerate(body.messages):
        items += _parse_message(message, f"messages[{index}]")
    return ChatInput(
        items,
        template_options=body.encode_template_options(),
        tools=tools,
        tool_choice=validate_tool_choice(tools, parse_tool_choice(body.tool_choice, body.parallel_tool_calls)),
        output_schema=parse_output_schema(body.response_format, "response_format.json_schema"),
        is_output_strict=bool(body.response_format and body.response_format.is_strict),
        reasoning_effort=body.reasoning_effort,
    )


def _parse_message(message: ChatMessage, param_path: str) -> list[Item]:
    reject_unsupported_fields(message, f"{param_path}.")
    if message.role != "assistant":
        require_field(message.content, f"{param_path}.content")
    content = parse_content(message.content or message.refusal, f"{param_path}.content")
    if message.role == "tool":
        return [ToolResultItem(require_field(message.tool_call_id, f"{param_path}.tool_call_id"), content)]
    if message.role != "assistant":
        return [Message(message.role, content, message.name)]
    reasoning = message.reasoning_content or message.reasoning
    tool_calls = [
        ToolCallItem(call.id or "", call.function.name, serialize_arguments(call.function.arguments))
        for call in message.tool_calls or ()
    ]
    reasoning_items = [Reasoning(reasoning)] if reasoning else []
    return [*reasoning_items, Message("assistant", content, message.name), *tool_calls]
