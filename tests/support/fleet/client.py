"""Sends requests and checks their output. The SDKs use too much CPU for thousands of concurrent streams."""

import asyncio
import json
from typing import Any

from tests.support.fleet.stateless_engine import (
    ARGUMENTS,
    CONTENT,
    JSON_TEMPERATURE,
    REASONING,
    STOP_STRING,
    TEXT_TEMPERATURE,
    TOOL_CALL_TEMPERATURE,
)
from tests.support.mock_vllm import DEFAULT_MODEL_NAME

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ_TOOL = {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}


class RetryableError(Exception):
    """A server error, after which a client would retry."""


async def send_request(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    """GET `path`, or POST `body` to it. Return the response's JSON, or the list of a stream's events."""
    data = json.dumps({"model": DEFAULT_MODEL_NAME, **body}).encode() if body else b""
    request_head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: close\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(
            f"{request_head}content-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data
        )
        headers = await reader.readuntil(b"\r\n\r\n")
        if b"text/event-stream" not in headers:
            status = int(headers.split(maxsplit=2)[1])
            response = json.loads(await reader.read())
            if status >= 500:
                raise RetryableError(response["error"]["message"])
            assert status == 200, response
            return response
        stream = bytearray()
        while chunk_size := int(await reader.readline(), 16):
            stream += await reader.readexactly(chunk_size)
            await reader.readexactly(len(b"\r\n"))
    finally:
        writer.close()
    events = [json.loads(line.removeprefix(b"data:")) for line in stream.splitlines() if line.startswith(b"data: {")]
    if error := events[-1].get("response", events[-1]).get("error"):
        assert "server_error" in (error["code"], error.get("type")), error
        raise RetryableError(error["message"])
    return events


def _join_deltas(events: list[Any], event_type: str) -> str:
    return "".join(event["delta"] for event in events if event["type"] == f"response.{event_type}.delta")


async def _stream_response(port: int, prompt: str, **fields: Any) -> list[Any]:
    events = await send_request(port, "/v1/responses", {"input": prompt, "stream": True, **fields})
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert _join_deltas(events, "reasoning_text").strip() == REASONING
    response = events[-1]["response"]
    assert await send_request(port, f"/v1/responses/{response['id']}") == response
    return events


async def check_stop_string(port: int, prompt: str) -> None:
    events = await _stream_response(port, prompt, temperature=TEXT_TEMPERATURE, stop=[STOP_STRING])
    assert _join_deltas(events, "output_text") == CONTENT


async def check_tool_call(port: int, prompt: str) -> None:
    events = await _stream_response(port, prompt, temperature=TOOL_CALL_TEMPERATURE, tools=[READ_TOOL])
    assert json.loads(_join_deltas(events, "function_call_arguments")) == ARGUMENTS


async def check_structured_output(port: int, prompt: str) -> None:
    text_options = {"format": {"type": "json_schema", "name": "file", "schema": SCHEMA}}
    events = await _stream_response(port, prompt, temperature=JSON_TEMPERATURE, text=text_options)
    assert json.loads(_join_deltas(events, "output_text")) == ARGUMENTS


async def check_two_choices(port: int, prompt: str) -> None:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "temperature": TEXT_TEMPERATURE,
        "stop": STOP_STRING,
        "n": 2,
    }
    events = await send_request(port, "/v1/chat/completions", body | {"stream": True})
    for index in range(2):
        deltas = [choice["delta"] for event in events for choice in event["choices"] if choice["index"] == index]
        reasoning = "".join(delta.get("reasoning_content") or "" for delta in deltas)
        content = "".join(delta.get("content") or "" for delta in deltas)
        assert (reasoning.strip(), content) == (REASONING, CONTENT), (reasoning, content)
