"""Sends a request in Chat Completions format through either OpenAI API, and normalizes the assistant's turn."""

from typing import NamedTuple

import pytest

from tests.support.api_variants import API_VARIANTS, CHAT_PATH
from tests.support.messages import DEFAULT_MESSAGES
from tests.support.parser_cases import TOOLS

# For tests of the prompt, which streaming cannot change.
for_each_api = pytest.mark.parametrize(
    "api_variant", [api_variant for api_variant in API_VARIANTS if not api_variant.stream], ids=str
)


class AssistantTurn(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, str]]
    finish_reason: str


def send_turn(api_variant, client, engine, messages=DEFAULT_MESSAGES, **fields):
    fields = {"messages": messages, "tools": TOOLS, **fields}
    if api_variant.path == CHAT_PATH:
        return api_variant.send_request(client, engine.name, **fields)
    return client.responses.create(
        model=engine.name, stream=api_variant.stream, extra_body=_to_responses_fields(**fields)
    )


def run_turn(api_variant, client, engine, messages=DEFAULT_MESSAGES, **fields):
    response = send_turn(api_variant, client, engine, messages, **fields)
    return parse_turn(api_variant, list(response) if api_variant.stream else response)


def _get_output_calls(response):
    return [(item.call_id, item.name, item.arguments) for item in response.output if item.type == "function_call"]


def _to_input_items(message):
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
    calls = message.get("tool_calls", ())
    return [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls] or [message]


def parse_turn(api_variant, response):
    """Convert `response`, which is the SDK's response object or the list of a stream's events."""
    normalized = api_variant.normalize_response(response)
    calls = get_tool_calls(api_variant, response)
    call_ids = {call_id for call_id, _, _ in calls}
    assert len(call_ids) == len(calls) and all(call_ids)
    finish_reason = normalized.finish_reason
    if api_variant.path != CHAT_PATH and calls and finish_reason == "stop":
        finish_reason = "tool_calls"
    return AssistantTurn(
        reasoning=normalized.reasoning,
        content=normalized.content,
        calls=[(name, arguments) for _, name, arguments in calls],
        finish_reason=finish_reason,
    )


def get_tool_calls(api_variant, response):
    """Return the id, name and arguments of each tool call in a response, or in the events received so far."""
    if api_variant.stream:
        return _merge_chat_call_deltas(response) if api_variant.path == CHAT_PATH else _merge_call_events(response)
    if api_variant.path == CHAT_PATH:
        calls = response.choices[0].message.tool_calls or ()
        return [(call.id, call.function.name, call.function.arguments) for call in calls]
    return _get_output_calls(response)


def _merge_chat_call_deltas(chunks):
    calls = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        for delta in choice.delta.tool_calls or ():
            assert delta.index <= len(calls)
            call_id, name, arguments = calls.get(delta.index, (delta.id, delta.function.name, ""))
            calls[delta.index] = (call_id, name, arguments + (delta.function.arguments or ""))
    return list(calls.values())


def _merge_call_events(events):
    calls = {}
    for event in events:
        if event.type == "response.output_item.added" and event.item.type == "function_call":
            calls[event.item.id] = (event.item.call_id, event.item.name, "")
        elif event.type == "response.function_call_arguments.delta":
            call_id, name, arguments = calls[event.item_id]
            calls[event.item_id] = (call_id, name, arguments + event.delta)
        elif event.type in ("response.completed", "response.incomplete"):
            assert _get_output_calls(event.response) == list(calls.values())
    return list(calls.values())


def to_responses_format(spec):
    """Convert a Chat Completions tool, tool choice or response format by inlining its nested object."""
    if not isinstance(spec, dict):
        return spec
    converted = {"type": spec["type"], **spec.get(spec["type"], {})}
    if "tools" in converted:
        converted["tools"] = list(map(to_responses_format, converted["tools"]))
    return converted


def _to_responses_fields(messages, tools, tool_choice=None, response_format=None, reasoning_effort=None, **fields):
    fields["input"] = [item for message in messages for item in _to_input_items(message)]
    fields["tools"] = list(map(to_responses_format, tools))
    if tool_choice:
        fields["tool_choice"] = to_responses_format(tool_choice)
    if response_format:
        fields["text"] = {"format": to_responses_format(response_format)}
    if reasoning_effort:
        fields["reasoning"] = {"effort": reasoning_effort}
    return fields
