"""Parses HTTP responses, validating them strictly against the SDKs' types."""

import json

from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.raw_http import parse_sse_events

_RESPONSE_EVENT_ADAPTER = TypeAdapter(ResponseStreamEvent)
_MESSAGE_EVENT_ADAPTER = TypeAdapter(RawMessageStreamEvent)


def parse_strict_json(model_type, response):
    assert response.status_code == 200, response.text
    return model_type.model_validate_json(response.text, strict=True)


def parse_sse_payloads(response):
    """Return the JSON text of each event of a stream that ends with [DONE]."""
    *events, last_event = parse_sse_events(response)
    assert last_event == (None, "[DONE]")
    return [data for _, data in events]


def parse_response_events(response):
    events = [_RESPONSE_EVENT_ADAPTER.validate_json(data, strict=True) for data in parse_sse_payloads(response)]
    assert [event.type for event in events] == [name for name, _ in parse_sse_events(response)[:-1]]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def parse_response(response):
    return (
        parse_response_events(response)[-1].response if _is_stream(response) else parse_strict_json(Response, response)
    )


def parse_message_events(response):
    named_events = [(name, data) for name, data in parse_sse_events(response) if name != "ping"]
    events = [_MESSAGE_EVENT_ADAPTER.validate_json(data, strict=True) for _, data in named_events]
    assert [event.type for event in events] == [name for name, _ in named_events]
    return events


def parse_message(response):
    """Return the Anthropic message in the body of `response`, or the one accumulated from its events."""
    if not _is_stream(response):
        return parse_strict_json(Message, response)
    message_start, *events, message_delta, message_stop = parse_message_events(response)
    assert (message_start.type, message_delta.type, message_stop.type) == (
        "message_start",
        "message_delta",
        "message_stop",
    )
    message = message_start.message
    block = None
    arguments = ""
    for event in events:
        assert event.index == len(message.content)
        assert (block is None) == (event.type == "content_block_start")
        if event.type == "content_block_start":
            block = event.content_block
            arguments = ""
        elif event.type == "content_block_stop":
            if block.type == "tool_use":
                block.input = parse_arguments(arguments)
            message.content.append(block)
            block = None
        elif event.delta.type == "input_json_delta":
            arguments += event.delta.partial_json
        else:
            field = event.delta.type.removesuffix("_delta")
            setattr(block, field, getattr(block, field) + getattr(event.delta, field))
    assert block is None and message_delta.usage.input_tokens == message.usage.input_tokens
    message.stop_reason = message_delta.delta.stop_reason
    message.stop_sequence = message_delta.delta.stop_sequence
    message.usage.output_tokens = message_delta.usage.output_tokens
    return message


def parse_arguments(arguments):
    """Parse tool call arguments. Truncated JSON gives an empty object."""
    try:
        return json.loads(arguments)
    except ValueError:
        return {}


def assert_anthropic_error(response, status):
    assert response.status_code == status, response.text[:1000]
    return ErrorResponse.model_validate_json(response.text, strict=True).error


def _is_stream(response):
    return response.headers["content-type"].startswith("text/event-stream")


def get_output_types(response):
    return [item.type for item in response.output]
