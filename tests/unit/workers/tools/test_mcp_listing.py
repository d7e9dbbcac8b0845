"""The limit on the number of an MCP server's tools."""

import asyncio

import pytest
from mcp.types import ListToolsResult, Tool

from tokenbus.workers.tools.results import MAX_TOOLS, list_tools


class SinglePageMcpClient:
    def __init__(self, tool_count):
        self._tools = [Tool(name=f"tool{index}", input_schema={"type": "object"}) for index in range(tool_count)]

    async def list_tools(self, cursor):
        return ListToolsResult(tools=self._tools)


def test_tool_listing_fails_when_last_page_exceeds_max_tools():
    assert len(asyncio.run(list_tools(SinglePageMcpClient(MAX_TOOLS)))) == MAX_TOOLS
    with pytest.raises(ValueError, match="more than"):
        asyncio.run(list_tools(SinglePageMcpClient(MAX_TOOLS + 1)))
