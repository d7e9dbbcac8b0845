"""Decodes requests of OpenAI's Responses API."""

import codecs

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from tokenbus.apis.decoding import BodyDecoder, reject_unsupported_fields
from tokenbus.apis.responses import echo
from tokenbus.apis.responses.body import ReasoningOptions, ResponsesBody
from tokenbus.apis.responses.codex_overflow import is_codex_turn
from tokenbus.apis.responses.item_decoder import parse_items
from tokenbus.apis.responses.mcp_servers import parse_mcp_servers
from tokenbus.apis.responses.tools import parse_tools
from tokenbus.apis.tool_specs import parse_output_schema, parse_tool_choice, validate_tool_choice
from tokenbus.schemas.affinity import compute_input_hash
from tokenbus.schemas.agent import DEFAULT_MAX_TOOL_CALLS, AgentOptions
from tokenbus.schemas.encoder_options import ResponsesOptions
from tokenbus.schemas.errors import ApiError, make_bad_request_error, quote_text
from tokenbus.schemas.ids import generate_response_id
from tokenbus.schemas.request import ChatInput, ResponsesCall
from tokenbus.schemas.stored.items import ItemReference, collect_tools

body_decoder = BodyDecoder(ResponsesBody)
_FIELD_NAMES = frozenset(ResponsesBody.__struct_fields__)


def decode_request(raw_body: bytes, tenant: str) -> ResponsesCall:
    return parse_body(_decode_body(raw_body), tenant)


def decode_compact_request(raw_body: bytes, tenant: str) -> ResponsesCall:
    body = replace(_decode_body(raw_body), store=False, stream=False, background=False)
    return replace(parse_body(body, tenant), agent_options=AgentOptions(compaction_mode="endpoint"))


def _decode_body(raw_body: bytes) -> ResponsesBody:
    """Decode `raw_body`. Without `input`, an unknown field is an error, because it may hold the prompt."""
    body = body_decoder.decode(raw_body)
    if body.input is None:
        try:
            fields = msgspec.json.decode(raw_body.removeprefix(codecs.BOM_UTF8), type=dict[str, Raw])
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:  # In a field that `body_decoder` skipped.
            raise _make_missing_input_error() from None
        if unknown_names := fields.keys() - _FIELD_NAMES:
            raise _make_missing_input_error(f" The field {quote_text(min(unknown_names))} is not part of this API.")
    return body


def _make_missing_input_error(detail: str = "") -> ApiError:
    return make_bad_request_error(f"`input` is required.{detail}", "input", "missing_required_parameter")


def parse_body(body: ResponsesBody, tenant: str) -> ResponsesCall:
    if body.input is None and not (body.previous_response_id or body.conversation):
        raise _make_missing_input_error()
    chat_input = parse_chat_input(body)
    include = body.include or ()
    should_store = body.store is not False
    if body.background and not should_store:
        raise make_bad_request_error("A background response must be stored.", "store")
    options = ResponsesOptions(
        echo.encode_small_fields(body, chat_input, should_store),
        reasoning_as_summary=bool(body.reasoning and body.reasoning.requested_summary),
        include_encrypted_reasoning="reasoning.encrypted_content" in include,
        is_codex_turn=is_codex_turn(body),
    )
    logprobs = (body.top_logprobs or 0) if body.top_logprobs or "message.output_text.logprobs" in include else None
    sampling = body.make_sampling_params(body.max_output_tokens, logprobs)
    response_id = generate_response_id(body.previous_response_id, compute_input_hash(chat_input))
    params = replace(
        body.make_request_params(response_id, tenant, sampling=sampling, encoder_options=options),
        store=should_store,
        include_final_response=should_store or chat_input.conversation_id is not None,
        return_token_ids=bool(body.enable_response_messages),
    )
    return ResponsesCall(
        params=params,
        chat_input=chat_input,
        echo=echo.encode_large_fields(body),
        agent_options=_parse_agent_options(body),
        is_background=bool(body.background),
    )


def parse_chat_input(body: ResponsesBody) -> ChatInput:
    conversation_id = body.conversation if isinstance(body.conversation, str | None) else body.conversation.id
    has_other_input = body.previous_response_id or conversation_id or body.instructions or body.tools
    if body.input in (None, []) and not has_other_input:
        raise _make_missing_input_error()
    if conversation_id is not None and body.previous_response_id is not None:
        raise make_bad_request_error("Give `conversation` or `previous_response_id`, not both.", "conversation")
    reasoning = body.reasoning or ReasoningOptions()
    items = parse_items(body.input)
    reject_unsupported_fields(reasoning, "reasoning.")
    if body.prompt_cache_options:
        reject_unsupported_fields(body.prompt_cache_options, "prompt_cache_options.")
    tools = parse_tools(body.tools)
    if any(tool.deferred for tool in tools):
        has_tool_search = any(tool.tool_type == "tool_search" for tool in collect_tools(tools, items))
        if not has_tool_search:  # The model could never load a deferred tool.
            tools = tuple(replace(tool, deferred=False) for tool in tools)
    tools = collect_tools(tools, items)
    tool_choice = parse_tool_choice(body.tool_choice, body.parallel_tool_calls)
    # MCP servers and stored items can add tools. In that case preprocess validates the choice, once it has them all.
    has_mcp_servers = any(spec.type == "mcp" for spec in body.tools or ())
    has_item_references = any(isinstance(item, ItemReference) for item in items)
    has_stored_items = body.previous_response_id or conversation_id or has_item_references
    return ChatInput(
        items=items,
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        template_options=body.encode_template_options(),
        tools=tools,
        tool_choice=tool_choice if has_mcp_servers or has_stored_items else validate_tool_choice(tools, tool_choice),
        output_schema=parse_output_schema(body.text.format if body.text else None, "text.format"),
        is_output_strict=bool(body.text and body.text.format and body.text.format.is_strict),
        reasoning_effort=reasoning.effort,
        truncation="on_overflow" if body.truncation == "auto" else None,
        conversation_id=conversation_id,
    )


def _parse_agent_options(body: ResponsesBody) -> AgentOptions | None:
    """Return the agent loop's options, or None if `body` needs neither MCP servers nor compaction."""
    last_item_type = body.input[-1].type if isinstance(body.input, list) and body.input else None
    if last_item_type == "compaction_trigger":
        return AgentOptions(compaction_mode="trigger")
    servers = parse_mcp_servers(body.tools)
    if last_item_type == "mcp_approval_response" and not servers:
        raise make_bad_request_error("An `mcp_approval_response` needs its `mcp` tool in `tools` again.", "tools")
    if not servers and not body.context_management:
        return None
    return AgentOptions(
        servers=servers,
        max_tool_calls=DEFAULT_MAX_TOOL_CALLS if body.max_tool_calls is None else body.max_tool_calls,
        compaction_mode="threshold" if body.context_management else "never",
        compaction_threshold=body.context_management[-1].compact_threshold if body.context_management else None,
    )
