"""The text that the model gets for an MCP call."""

import asyncio

import httpx2
import pytest
from mcp.types import CallToolResult, TextContent

from tests.support.mcp_server import MockMcpServer
from tokenbus.schemas.bus_messages import McpRequest
from tokenbus.workers.tools.results import convert_call_result
from tokenbus.workers.tools.session import McpSession


@pytest.mark.parametrize(
    ("texts", "structured_content", "expected_output"),
    [
        (["Found 1 row."], {"rows": [7]}, 'Found 1 row.\n{"rows":[7]}'),
        (["Done."], {"result": 7}, 'Done.\n{"result":7}'),
        ([], {"result": []}, '{"result":[]}'),
        (['{"rows": [7]}'], {"rows": [7]}, '{"rows": [7]}'),
        (["7"], {"result": "7"}, "7"),
        (["7", "8"], {"result": [7, 8]}, "7\n8"),
    ],
)
def test_structured_content_is_appended_unless_text_repeats_it(texts, structured_content, expected_output):
    result = CallToolResult(content=[TextContent(text=text) for text in texts], structured_content=structured_content)
    assert convert_call_result("key", result).output == expected_output


def test_call_succeeds_when_tool_listing_is_rate_limited():
    request = McpRequest(
        key="key",
        coordinator="ingress",
        session_id="session",
        server_name="shop",
        headers={},
        tool_name="buy",
        arguments="{}",
        timeout_s=30,
        traceparent=None,
    )
    results = []
    with MockMcpServer() as server:
        server.error_statuses["tools/list"] = 429
        session = McpSession(server.url, request.coordinator, httpx2.create_ssl_context())
        session.submit_request(request, results.append)
        session.close()
        asyncio.run(session.run())
    assert [(result.output, result.error) for result in results] == [("Bought.", None)]
