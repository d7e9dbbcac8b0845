"""Converts an MCP server's listings and call results."""

import msgspec
from mcp import Client
from mcp.types import CallToolResult, EmbeddedResource, ResourceLink, TextContent, TextResourceContents

from tokenbus.schemas.agent import McpTool
from tokenbus.schemas.bus_messages import McpResult

MAX_RESULT_BYTES = 4 * 2**20
MAX_TOOLS = 1000


def convert_call_result(key: str, call_result: CallToolResult) -> McpResult:
    text = _extract_text(call_result)
    if len(text) > MAX_RESULT_BYTES:
        return McpResult(key, error=f"The result is larger than {MAX_RESULT_BYTES // 2**20} MiB.")
    if call_result.is_error:
        return McpResult(key, error=text or "The tool failed.")
    return McpResult(key, output=text)


async def list_tools(client: Client) -> list[McpTool]:
    """Return the server's tools from all pages. Raise ValueError if there are more than MAX_TOOLS."""
    tools: list[McpTool] = []
    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            read_only = bool(tool.annotations and tool.annotations.read_only_hint)
            input_schema = msgspec.Raw(msgspec.json.encode(tool.input_schema))
            tools.append(
                McpTool(name=tool.name, description=tool.description, input_schema=input_schema, read_only=read_only)
            )
        if len(tools) > MAX_TOOLS:
            raise ValueError(f"it has more than {MAX_TOOLS} tools")
        if not (cursor := page.next_cursor):
            return tools


def _extract_text(result: CallToolResult) -> str:
    texts = []
    for block in result.content:
        if isinstance(block, TextContent):
            texts.append(block.text)
        elif isinstance(block, EmbeddedResource) and isinstance(block.resource, TextResourceContents):
            texts.append(block.resource.text)
        elif isinstance(block, ResourceLink):
            texts.append(str(block.uri))
        else:
            texts.append(f"[{block.type} content, which cannot be shown]")
    if result.structured_content is not None and not _is_repeated_in_texts(result.structured_content, texts):
        texts.append(msgspec.json.encode(result.structured_content).decode())
    return "\n".join(texts)


def _is_repeated_in_texts(structured_content: object, texts: list[str]) -> bool:
    """Return whether `texts` have all data of `structured_content`, as most servers send both."""
    values = [_parse_json(text) for text in texts]
    if structured_content in values:
        return True
    if not isinstance(structured_content, dict) or structured_content.keys() != {"result"}:
        return False
    # The official SDK wraps a value that is not an object in `result`, and writes one text per element of a list.
    result = structured_content["result"]
    return bool(texts) and ([result] in (texts, values) or result in (texts, values))


def _parse_json(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError, RecursionError:
        return text
