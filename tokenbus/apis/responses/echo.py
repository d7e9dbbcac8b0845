"""Encodes the request fields that a response echoes, as the members of a JSON object without its braces."""

from collections.abc import Mapping

from msgspec.json import encode

from tokenbus.apis.responses.body import ResponsesBody, TextOptions
from tokenbus.apis.responses.tool_encoder import encode_echoed_tool
from tokenbus.apis.tool_specs import ToolChoiceField, ToolChoiceSpec, ToolReference
from tokenbus.schemas.request import ChatInput


def encode_large_fields(body: ResponsesBody) -> bytes:
    """Encode `instructions`, `tools` and `text`, which are large and rarely change between turns."""
    tools = [encode_echoed_tool(tool) for tool in body.tools or ()]
    return _encode_members({"instructions": body.instructions, "tools": tools, "text": _encode_text_options(body.text)})


def encode_small_fields(body: ResponsesBody, chat_input: ChatInput, should_store: bool) -> bytes:
    """Encode the echoed fields other than the sampling parameters and those of `encode_large_fields`."""
    conversation_id = chat_input.conversation_id
    return _encode_members(
        {
            "background": bool(body.background),
            "conversation": {"id": conversation_id} if conversation_id else None,
            "max_output_tokens": body.max_output_tokens,
            "max_tool_calls": body.max_tool_calls,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "previous_response_id": body.previous_response_id,
            "prompt_cache_key": body.prompt_cache_key,
            "reasoning": {
                "effort": chat_input.reasoning_effort,
                "summary": body.reasoning.requested_summary if body.reasoning else None,
            },
            "safety_identifier": body.safety_identifier,
            "service_tier": "default",
            "store": should_store,
            "tool_choice": _encode_tool_choice(body.tool_choice),
            "top_logprobs": body.top_logprobs or 0,
            "truncation": body.truncation or "disabled",
            "user": body.user,
        }
    )


def _encode_members(fields: Mapping[str, object]) -> bytes:
    # Schemas are copied verbatim and can contain line breaks, which `format_event` does not accept.
    return encode(fields)[1:-1].replace(b"\n", b"").replace(b"\r", b"")


def _encode_text_options(options: TextOptions | None) -> dict[str, object]:
    spec = options.format if options else None
    if spec is None or spec.type != "json_schema":
        return {"format": {"type": spec.type if spec else "text"}}
    schema_spec = spec.json_schema or spec
    output_format = {
        "type": "json_schema",
        "name": schema_spec.name or "output",
        "description": schema_spec.description,
        "schema": schema_spec.schema,
        "strict": bool(schema_spec.strict),
    }
    return {"format": output_format}


def _encode_tool_choice(spec: ToolChoiceField) -> object:
    if not isinstance(spec, ToolChoiceSpec):
        return spec or "auto"
    if spec.type != "allowed_tools":
        return _encode_tool_reference(spec)
    allowed_tools = spec.allowed_tools or spec
    return {
        "type": "allowed_tools",
        "mode": allowed_tools.mode or "auto",
        "tools": [_encode_tool_reference(tool) for tool in allowed_tools.tools or ()],
    }


def _encode_tool_reference(tool: ToolReference) -> dict[str, object]:
    fields = {"name": (tool.function or tool).name, "namespace": tool.namespace, "server_label": tool.server_label}
    return {"type": tool.type or "function", **{name: value for name, value in fields.items() if value}}
