"""The options of an agent loop: MCP servers and compaction. They are never sent to the pipeline workers."""

import re
from typing import Literal

import msgspec
from msgspec import Raw

DEFAULT_MAX_TOOL_CALLS = 100
MCP_LIST_TOOLS_ID_PREFIX = "mcpl"
# An MCP error is stored as text, from which the status is parsed again for the client.
HTTP_ERROR_TEMPLATE = "The server answered with HTTP status {status}: {cause}"
HTTP_ERROR_PATTERN = re.compile(HTTP_ERROR_TEMPLATE.format(status=r"([45]\d\d)", cause=""), re.ASCII)

# "threshold": before a model call whose prompt exceeds the threshold. "trigger": for a `compaction_trigger` input item,
# instead of an answer. "endpoint": the same, with the response body of /v1/responses/compact.
type CompactionMode = Literal["never", "threshold", "trigger", "endpoint"]


class McpTool(msgspec.Struct):
    name: str
    description: str | None
    input_schema: Raw
    read_only: bool


class ToolFilter(msgspec.Struct, forbid_unknown_fields=True):
    """Unknown fields are rejected, because a filter with a misspelled field would match every tool."""

    tool_names: list[str] | None = None
    read_only: bool | None = None

    def matches(self, tool: McpTool) -> bool:
        return (self.tool_names is None or tool.name in self.tool_names) and self.read_only in (None, tool.read_only)


class ApprovalRules(msgspec.Struct, forbid_unknown_fields=True):
    always: ToolFilter | None = None
    never: ToolFilter | None = None


class McpServer(msgspec.Struct, frozen=True):
    label: str
    url: str | None
    description: str | None
    headers: dict[str, str]
    allowed_tools: ToolFilter
    approval_rules: ApprovalRules
    configured_name: str | None = None  # The [TENANT:]LABEL of the --mcp-server that `url` or `label` selects.

    def needs_approval(self, tool: McpTool) -> bool:
        rules = self.approval_rules
        if rules.always and rules.always.matches(tool):
            return True
        return not (rules.never and rules.never.matches(tool))


class RequestIdentity(msgspec.Struct, frozen=True, kw_only=True):
    """Links the attempts that a client makes for one HTTP request."""

    digest: str  # Of the body and the `Idempotency-Key` header.
    has_idempotency_key: bool
    is_retry: bool  # An SDK has marked this attempt as an automatic retry.


class AgentOptions(msgspec.Struct, frozen=True, kw_only=True):
    servers: list[McpServer] = []
    max_tool_calls: int = DEFAULT_MAX_TOOL_CALLS
    compaction_mode: CompactionMode = "never"
    compaction_threshold: int | None = None  # In prompt tokens.
    identity: RequestIdentity | None = None
