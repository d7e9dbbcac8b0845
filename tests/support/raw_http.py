"""HTTP without an SDK: raw sockets, server-sent events and error bodies."""

import json
import socket
from collections.abc import Mapping
from typing import Any

import httpx2

from tests.support.waiting import DEFAULT_TIMEOUT_S

RECEIVE_BUFFER_BYTES = 4096


def open_connection(port: int) -> socket.socket:
    """Connect with a small receive buffer, so that a client that does not read soon causes back pressure."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
    connection.settimeout(DEFAULT_TIMEOUT_S)
    connection.connect(("127.0.0.1", port))
    return connection


def make_request_head(port: int, path: str, content_length: int) -> bytes:
    lines = [f"POST {path} HTTP/1.1", f"Host: 127.0.0.1:{port}", "Content-Type: application/json"]
    return "\r\n".join([*lines, f"Content-Length: {content_length}", "", ""]).encode()


def post_without_reading(port: int, path: str, body: Mapping[str, Any]) -> socket.socket:
    connection = open_connection(port)
    data = json.dumps(body).encode()
    connection.sendall(make_request_head(port, path, len(data)) + data)
    return connection


def parse_sse_events(response: httpx2.Response) -> list[tuple[str | None, str]]:
    """Return the name and the data of each server-sent event in `response`."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, remainder = response.text.split("\n\n")
    assert remainder == ""
    events = [dict(line.split(": ", 1) for line in block.split("\n") if not line.startswith(":")) for block in blocks]
    return [(event.get("event"), event["data"]) for event in events if event]


def assert_error_response(response: httpx2.Response, status: int) -> dict[str, Any]:
    """Assert that `response` is an HTTP error with `status` in OpenAI's format, and return its error object."""
    assert response.status_code == status, response.text[:1000]
    assert response.headers["content-type"].startswith("application/json")
    error = response.json()["error"]
    assert error.keys() >= {"message", "type", "param", "code"}
    assert error["message"] and error["type"]
    assert response.headers["x-tokenbus-error-code"] == error["code"]
    return error


def make_auth_headers(api_key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {api_key}"}
