"""An MCP server made with the official package, served from a thread of the test process."""

import asyncio
import threading

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from starlette.responses import Response

from tests.support.ports import find_free_port
from tests.support.waiting import wait_until


class MockMcpServer:
    """Records tool names in `calls`, and the path and headers of each HTTP request in `requests`.

    A request whose JSON-RPC method is in `error_statuses` gets that HTTP status.
    """

    def __init__(self):
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}/mcp"
        self.calls = []
        self.requests = []
        self.error_statuses = {}
        self.is_hang_released = False
        server = MCPServer("shop", log_level="CRITICAL")

        @server.tool(annotations=ToolAnnotations(read_only_hint=True))
        def price(fruit: str = "apple") -> str:
            """Tells the price of a fruit."""
            self.calls.append("price")
            return "It costs 42 coins."

        @server.tool()
        def buy() -> str:
            self.calls.append("buy")
            return "Bought."

        @server.tool()
        def fail() -> str:
            raise ToolError("Sold out.")

        @server.tool()
        async def hang() -> str:
            self.calls.append("hang")
            while not self.is_hang_released:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            return "Released."

        app = server.streamable_http_app()

        async def record_request(scope, receive, send):
            status = None
            if scope["type"] == "http":
                headers = dict(scope["headers"])
                self.requests.append((scope["path"], headers))
                status = self.error_statuses.get(headers.get(b"mcp-method", b"").decode())
            await (Response(status_code=status) if status else app)(scope, receive, send)

        config = uvicorn.Config(record_request, port=port, log_config=None, timeout_graceful_shutdown=0)
        self._server = uvicorn.Server(config)

    @property
    def methods(self):
        """The JSON-RPC method of each request."""
        return [headers[b"mcp-method"].decode() for _, headers in self.requests if b"mcp-method" in headers]

    def make_tool_spec(self, **fields):
        """Return the `mcp` tool that selects this server in a request's `tools`."""
        return {"type": "mcp", "server_label": "shop", "server_url": self.url, "require_approval": "never", **fields}

    def __enter__(self):
        threading.Thread(target=self._server.run, daemon=True).start()
        wait_until(lambda: self._server.started, "the MCP server to listen")
        return self

    def __exit__(self, *exception_info):
        self._server.should_exit = True
