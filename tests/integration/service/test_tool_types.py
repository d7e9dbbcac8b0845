"""Client-executed tool types: namespaces, custom tools and tool search."""

import pytest
from openai.types.responses import ResponseItemList

from tests.support.api_variants import MESSAGES_PATH
from tests.support.messages import (
    ADAPTIVE_THINKING,
    ANTHROPIC_FIND_TOOL,
    FIND_TOOL,
    dump_output_items,
    make_user_message,
)
from tests.support.model_output import TOOL_RESULT_MARKER, format_tool_call
from tests.support.raw_http import assert_error_response
from tests.support.recorded_request import are_prompts_prefix_chained
from tests.support.response_parsing import parse_message, parse_response_events, parse_strict_json

FIND_FUNCTION_TOOL = {"type": "function", **FIND_TOOL}
NAMESPACE_TOOL = {"type": "namespace", "name": "woods", "description": "About trees.", "tools": [FIND_FUNCTION_TOOL]}
TOOL_SEARCH_TOOL = {"type": "tool_search", "execution": "client"}


def make_tool_result(call, type_name="function_call_output", **fields):
    return {"type": type_name, "call_id": call.call_id, **(fields or {"output": "Found."})}


@pytest.mark.parametrize("generated_name", ["woods__find", "find"])
def test_namespaced_call_has_separate_name_and_namespace(create_valid_response, engine, stream, generated_name):
    engine.set_response(format_tool_call(generated_name, q="oak"))
    first_response = create_valid_response("Oak?", tools=[NAMESPACE_TOOL], stream=stream)
    (call,) = first_response.output
    assert (call.name, call.namespace) == ("find", "woods")
    assert "About trees." in engine.last_request.prompt
    create_valid_response(
        [make_user_message("Oak?"), *dump_output_items(first_response), make_tool_result(call)], tools=[NAMESPACE_TOOL]
    )
    assert format_tool_call("woods__find", q="oak") in engine.last_request.prompt


@pytest.mark.parametrize(("syntax", "grammar"), [("lark", "start: /[^<]+/"), ("regex", "[^<]+")])
def test_custom_tool_accepts_free_text_and_renders_grammar_in_prompt(
    create_valid_response, post, engine, syntax, grammar
):
    text = 'one "line"\ntwo'
    tool_format = {"type": "grammar", "syntax": syntax, "definition": grammar}
    tools = [{"type": "custom", "name": "patch", "format": tool_format}]
    engine.set_response(format_tool_call("patch", input=text))
    events = parse_response_events(post("/v1/responses", input="Edit.", tools=tools, stream=True))
    (call,) = events[-1].response.output
    assert (call.type, call.input) == ("custom_tool_call", text)
    assert grammar in engine.last_request.prompt
    assert "".join(event.delta for event in events if event.type.endswith(".delta")) == text
    create_valid_response(
        [
            make_user_message("Edit."),
            *dump_output_items(events[-1].response),
            make_tool_result(call, "custom_tool_call_output"),
        ],
        tools=tools,
    )
    assert are_prompts_prefix_chained(engine.requests)


def test_tool_search_loads_deferred_tools_and_preserves_prompt_prefix(create_valid_response, stack, engine, stream):
    tools = [TOOL_SEARCH_TOOL, {**FIND_FUNCTION_TOOL, "name": "hidden", "defer_loading": True}]
    engine.set_response(format_tool_call("tool_search", query="trees"))
    engine.set_response(format_tool_call("woods__find", q="oak"), prompt_contains=TOOL_RESULT_MARKER)
    first_response = create_valid_response("Oak?", tools=tools, stream=stream)
    (search_call,) = first_response.output
    assert (search_call.type, search_call.arguments) == ("tool_search_call", {"query": "trees"})
    search_result = make_tool_result(search_call, "tool_search_output", tools=[NAMESPACE_TOOL])
    second_response = create_valid_response(
        [search_result], tools=tools, previous_response_id=first_response.id, stream=stream
    )
    assert second_response.output[0].namespace == "woods"
    assert are_prompts_prefix_chained(engine.requests)
    assert "Finds." in engine.last_request.prompt
    assert "hidden" not in engine.last_request.prompt
    parse_strict_json(ResponseItemList, stack.http.get(f"/v1/responses/{second_response.id}/input_items"))


def test_additional_tools_item_persists_in_later_turns(create_valid_response, stack, engine):
    first_response = create_valid_response(
        [{"type": "additional_tools", "role": "developer", "tools": [NAMESPACE_TOOL]}, make_user_message("Hi")]
    )
    engine.set_response(format_tool_call("woods__find", q="oak"))
    assert create_valid_response("Oak?", previous_response_id=first_response.id).output[0].namespace == "woods"
    parse_strict_json(ResponseItemList, stack.http.get(f"/v1/responses/{first_response.id}/input_items"))


@pytest.mark.parametrize(
    "extra_blocks", [[], [{"type": "text", "text": "It is loaded."}]], ids=["alone", "with a note"]
)
def test_tool_reference_loads_deferred_tool(post, engine, extra_blocks):
    tools = [
        {**ANTHROPIC_FIND_TOOL, "name": "search", "description": ""},
        {**ANTHROPIC_FIND_TOOL, "defer_loading": True},
    ]
    engine.set_response(format_tool_call("search", q="trees"))
    (call,) = parse_message(
        post(MESSAGES_PATH, messages=[make_user_message("Oak?")], tools=tools, thinking=ADAPTIVE_THINKING)
    ).content
    assert "Finds." not in engine.last_request.prompt
    search_result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "tool_reference", "tool_name": "find"}],
    }
    engine.set_response(format_tool_call("find", q="oak"))
    messages = [
        make_user_message("Oak?"),
        {"role": "assistant", "content": [call.model_dump()]},
        make_user_message([search_result, *extra_blocks]),
    ]
    message = parse_message(post(MESSAGES_PATH, messages=messages, tools=tools, thinking=ADAPTIVE_THINKING))
    assert message.content[0].name == "find"
    assert "Finds." in engine.last_request.prompt
    assert are_prompts_prefix_chained(engine.requests)
    assert ("It is loaded.\n</tool_response>" in engine.last_request.prompt) == bool(extra_blocks)


@pytest.mark.parametrize("type_name", ["web_search", "file_search", "code_interpreter", "tool_search"])
def test_hosted_tool_is_rejected(post, type_name):
    error = assert_error_response(post("/v1/responses", input="Hi", tools=[{"type": type_name}]), 400)
    assert error["code"] == "unsupported_tool"
    assert ('web_search = "disabled"' in error["message"]) == (type_name == "web_search")


def test_additional_tools_item_survives_compact_route(create_valid_response, post, engine):
    patch_tool = {"type": "custom", "name": "patch", "description": "Patches."}
    input_items = [
        {"type": "additional_tools", "role": "developer", "tools": [NAMESPACE_TOOL, patch_tool]},
        make_user_message("Hi"),
    ]
    compacted_items = post("/v1/responses/compact", input=input_items).json()["output"]
    engine.set_response(format_tool_call("woods__find", q="oak") + format_tool_call("patch", input="+a"))
    find_call, patch_call = create_valid_response([*compacted_items, make_user_message("Oak?")]).output
    assert find_call.namespace == "woods"
    assert find_call.name == "find"
    assert patch_call.type == "custom_tool_call"
    assert patch_call.input == "+a"
    assert engine.last_request.prompt.count("Put the raw text") == 1  # The instruction added for a custom tool.
