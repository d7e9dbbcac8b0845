"""Decodes the `mcp` tools of the Responses API into MCP server settings."""

import re

from tokenbus.apis.decoding import make_unsupported_error, require_field
from tokenbus.apis.responses.tools import ResponsesTool
from tokenbus.apis.tool_specs import validate_tools
from tokenbus.schemas.agent import ApprovalRules, McpServer, ToolFilter
from tokenbus.schemas.errors import make_bad_request_error
from tokenbus.schemas.stored.items import Tool

_HEADER_NAME_PATTERN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE_PATTERN = re.compile(r"(?:[!-~](?:[ -~\t]*[!-~])?)?")


def parse_mcp_servers(specs: list[ResponsesTool] | None) -> list[McpServer]:
    servers = [
        _parse_mcp_server(spec, f"tools[{index}]") for index, spec in enumerate(specs or ()) if spec.type == "mcp"
    ]
    if len({server.label for server in servers}) < len(servers):
        raise make_bad_request_error("Two MCP servers have the same `server_label`.", "tools")
    return servers


def _parse_mcp_server(spec: ResponsesTool, param_path: str) -> McpServer:
    if spec.connector_id or spec.tunnel_id:
        raise make_unsupported_error(f"{param_path}.{'connector_id' if spec.connector_id else 'tunnel_id'}")
    if spec.defer_loading:  # Only a hosted tool search could find the server's tools.
        raise make_unsupported_error(f"{param_path}.defer_loading")
    label = require_field(spec.server_label, f"{param_path}.server_label")
    validate_tools([Tool(label, "", b"")])  # The label prefixes tool names, so it must be a valid tool name.
    headers = dict(spec.headers or {})
    if spec.authorization:
        headers["authorization"] = f"Bearer {spec.authorization}"
    for name, value in headers.items():
        if _HEADER_NAME_PATTERN.fullmatch(name) and _HEADER_VALUE_PATTERN.fullmatch(value):
            continue
        # The message omits the header, which may contain a secret.
        message = "`headers` and `authorization` take valid header names and printable ASCII, with no space at an end."
        raise make_bad_request_error(message, param_path)
    allowed_tools = spec.allowed_tools if isinstance(spec.allowed_tools, ToolFilter) else ToolFilter(spec.allowed_tools)
    approval_rules = spec.require_approval
    # `never` selects the tools that need no approval, and `ToolFilter()` matches every tool.
    if not isinstance(approval_rules, ApprovalRules):
        approval_rules = ApprovalRules(never=ToolFilter() if approval_rules == "never" else None)
    elif approval_rules.never == ToolFilter():  # But an empty filter from the client exempts no tool.
        approval_rules = ApprovalRules()
    return McpServer(
        label=label,
        url=spec.server_url,
        description=spec.server_description,
        headers=headers,
        allowed_tools=allowed_tools,
        approval_rules=approval_rules,
    )
