"""One stack for this package, with two tenants, an MCP server and a second engine with a short context."""

import contextlib

import openai
import pytest

from tests.support.mcp_server import MockMcpServer
from tests.support.mock_vllm import MockVllmEngine
from tests.support.model import build_model
from tests.support.response_parsing import parse_response
from tests.support.stack import Stack
from tests.support.stack_options import AGENT_SHORT_CONTEXT_LENGTH, API_KEY, MCP_TIMEOUT_S, OTHER_TENANT_API_KEY


@pytest.fixture(scope="package")
def shared_mcp_server():
    with MockMcpServer() as mcp_server:
        yield mcp_server


@pytest.fixture
def mcp_server(shared_mcp_server):
    shared_mcp_server.calls.clear()
    shared_mcp_server.requests.clear()
    shared_mcp_server.error_statuses.clear()
    shared_mcp_server.is_hang_released = False
    return shared_mcp_server


@pytest.fixture(scope="package")
def shared_stack(tmp_path_factory, shared_mcp_server):
    directory = tmp_path_factory.mktemp("agents")
    model = build_model(directory / "qwen", small=True)
    options = (
        *("--mcp-server", f"shop={shared_mcp_server.url}", "--mcp-server", f"gone={shared_mcp_server.url}-gone"),
        *("--mcp-server", f"other:private={shared_mcp_server.url}?key=other"),
        *("--mcp-timeout", MCP_TIMEOUT_S, "--alias", "claude-*=acme/scripted"),
        *("--api-key", f"first:{API_KEY}", "--api-key", f"other:{OTHER_TENANT_API_KEY}"),
    )
    with contextlib.ExitStack() as exit_stack:
        engines = map(
            exit_stack.enter_context,
            [MockVllmEngine(model), MockVllmEngine(model, name="short", context_length=AGENT_SHORT_CONTEXT_LENGTH)],
        )
        stack = Stack(directory, *engines, options=options)
        stack.http.headers["authorization"] = f"Bearer {API_KEY}"
        stack.client.api_key = stack.anthropic.api_key = API_KEY
        yield exit_stack.enter_context(stack)


@pytest.fixture
def other_tenant_client(stack):
    """The other tenant's client."""
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key=OTHER_TENANT_API_KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def short_context_engine(stack):
    return stack.engines[1]


@pytest.fixture
def create_valid_response(post):
    """`create_valid_response(input, **fields)` validates the new response and its events against the SDK's types."""
    return lambda input, **fields: parse_response(post("/v1/responses", input=input, **fields))
