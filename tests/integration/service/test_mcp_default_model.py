"""The embedded engine and the default model, with an MCP server."""

import pytest

from tests.support.stack import Stack
from tokenbus.schemas.settings import DEFAULT_MODEL


@pytest.mark.embedded_engine
@pytest.mark.timeout(900)  # The first run downloads the model.
def test_default_model_receives_result_of_forced_mcp_call(enter_context, tmp_path, mcp_server):
    stack = enter_context(Stack(tmp_path, options=("--mcp-server", f"shop={mcp_server.url}")))
    response = stack.client.responses.create(
        model=DEFAULT_MODEL,
        input="What is the price of an apple?",
        tools=[mcp_server.make_tool_spec(allowed_tools=["price"])],
        tool_choice={"type": "mcp", "server_label": "shop", "name": "price"},
        max_tool_calls=1,
        max_output_tokens=64,
        temperature=0,
        extra_body={"enable_response_messages": True},
    )
    assert [item.type for item in response.output] == ["mcp_list_tools", "mcp_call", "message"]
    assert mcp_server.calls == ["price"]
    first_prompt, second_prompt = (turn["message"] for turn in response.input_messages)
    assert second_prompt.startswith(first_prompt)
    assert "It costs 42 coins." in second_prompt
