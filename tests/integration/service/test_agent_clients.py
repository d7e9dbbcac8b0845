"""Minimal requests in the format of each agent client, and the server behaviour that those clients rely on."""

import json
import re

import anthropic
import grpc
import pytest

from tests.support.api_variants import MESSAGES_PATH
from tests.support.messages import (
    ANTHROPIC_FIND_TOOL,
    FIND_TOOL,
    dump_output_items,
    make_item_reference,
    make_user_message,
)
from tests.support.model_output import REASONING_BLOCK, TOOL_RESULT_MARKER, format_tool_call
from tests.support.raw_http import assert_error_response
from tests.support.recorded_request import are_prompts_prefix_chained
from tests.support.response_parsing import assert_anthropic_error, parse_message, parse_response_events
from tests.support.script import Fail, Pause
from tests.support.stack_options import AGENT_SHORT_CONTEXT_LENGTH

FIND_FUNCTION_TOOL = {"type": "function", **FIND_TOOL}
OVERSIZED_TEXT = "word " * AGENT_SHORT_CONTEXT_LENGTH


@pytest.fixture
def tool_calling_engine(engine):
    engine.set_response(REASONING_BLOCK + format_tool_call("find", q="oak"))
    engine.set_response('{"q": "done"}', prompt_contains=TOOL_RESULT_MARKER)
    return engine


def make_tool_result(response, **fields):
    return {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "Found.", **fields}


def test_tool_loop_completes_with_codex_requests(create_valid_response, tool_calling_engine):
    fields = {
        "tools": [
            FIND_FUNCTION_TOOL,
            {"type": "namespace", "name": "goals", "tools": [{**FIND_FUNCTION_TOOL, "name": "get"}]},
        ],
        "tool_choice": "auto",
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"turn": "1"},
        "prompt_cache_key": "session",
        "store": False,
        "stream": True,
    }
    items = [
        {"type": "message", "id": f"msg_{number}", "role": role, "content": [{"type": "input_text", "text": role}] * 2}
        for number, role in enumerate(["developer", "developer", "user", "user"])
    ]
    first_response = create_valid_response(items, **fields)
    assert first_response.output[0].summary[0].text == "Let me see."
    tool_result = make_tool_result(first_response, id="fco_1")
    assert create_valid_response([*items, *dump_output_items(first_response), tool_result], **fields).output_text
    assert are_prompts_prefix_chained(tool_calling_engine.requests)
    truncated_call = dump_output_items(first_response)[1] | {"arguments": '{"q": '}
    assert create_valid_response(
        [*items, truncated_call, make_tool_result(first_response)], **fields | {"tools": []}
    ).output_text


def test_tool_loop_completes_with_claude_code_requests(post, tool_calling_engine):
    def send_messages(client_version, *messages):
        system = [f"x-anthropic-billing-header: cc_version={client_version};", "You edit code."]
        response = post(
            f"{MESSAGES_PATH}?beta=true",
            model="claude-opus-9",
            system=[{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system],
            messages=messages,
            tools=[ANTHROPIC_FIND_TOOL],
            max_tokens=128_000,
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
            stream=True,
        )
        return parse_message(response)

    first_response = send_messages(
        "1.abc", make_user_message("Oak?"), {"role": "system", "content": [{"type": "text", "text": "A late note."}]}
    )
    assistant_message = {"role": "assistant", "content": [block.model_dump() for block in first_response.content]}
    result = make_user_message(
        [{"type": "tool_result", "tool_use_id": first_response.content[-1].id, "content": "Found."}]
    )
    system_message = {"role": "system", "content": "A late note."}
    assert send_messages("1.def", make_user_message("Oak?"), system_message, assistant_message, result).content
    prompt = tool_calling_engine.last_request.prompt
    assert are_prompts_prefix_chained(tool_calling_engine.requests)
    assert "billing" not in prompt
    assert prompt.index("Oak?") < prompt.index("A late note.") < prompt.index("Let me see.")


def test_tool_loop_completes_with_agents_sdk_requests(create_valid_response, tool_calling_engine):
    schema = FIND_TOOL["parameters"] | {"required": ["q"], "additionalProperties": False}
    output_format = {"type": "json_schema", "name": "final_output", "schema": schema, "strict": True}
    fields = {
        "tools": [FIND_FUNCTION_TOOL | {"parameters": schema, "strict": True}],
        "text": {"format": output_format},
        "include": [],
    }
    first_response = create_valid_response([make_user_message("Oak?")], instructions="Find.", **fields)
    final_response = create_valid_response(
        [make_user_message("Oak?"), *dump_output_items(first_response), make_tool_result(first_response)],
        instructions="Find.",
        **fields,
    )
    assert json.loads(final_response.output_text) == {"q": "done"}


def test_tool_loop_completes_with_ai_sdk_requests(create_valid_response, tool_calling_engine):
    user_message = make_user_message([{"type": "input_text", "text": "Oak?"}])
    first_response = create_valid_response([user_message], tools=[FIND_FUNCTION_TOOL], tool_choice="auto")
    create_valid_response(
        [user_message, *map(make_item_reference, first_response.output), make_tool_result(first_response)],
        tools=[FIND_FUNCTION_TOOL],
        tool_choice="auto",
    )
    assert are_prompts_prefix_chained(tool_calling_engine.requests)
    assert "Let me see." in tool_calling_engine.last_request.prompt


def test_tool_loop_completes_with_anthropic_tool_runner(stack, engine):
    @anthropic.beta_tool
    def find(q: str) -> str:
        """Finds."""
        return f"Found {q}."

    engine.set_response(format_tool_call("find", q="oak"))
    engine.set_response("Done.", prompt_contains="Found oak.")
    runner = stack.anthropic.beta.messages.tool_runner(
        model=engine.name, max_tokens=99, tools=[find], messages=[make_user_message("Oak?")]
    )
    assert runner.until_done().content[0].text == "Done."


def test_context_overflow_error_has_format_that_triggers_client_compaction(post, short_context_engine, stream):
    response = post("/v1/responses", model=short_context_engine.name, input=OVERSIZED_TEXT, stream=stream)
    assert assert_error_response(response, 400)["code"] == "context_length_exceeded"
    assert response.headers["x-should-retry"] == "false"
    error = assert_anthropic_error(
        post(
            MESSAGES_PATH, model=short_context_engine.name, messages=[make_user_message(OVERSIZED_TEXT)], stream=stream
        ),
        400,
    )
    assert re.match(r"prompt is too long: \d+ tokens > \d+ maximum", error.message)


def test_max_tokens_is_clamped_to_remaining_context(post, short_context_engine):
    parse_message(
        post(MESSAGES_PATH, model=short_context_engine.name, messages=[make_user_message("Hi")], max_tokens=128_000)
    )
    engine_request = short_context_engine.last_request
    assert engine_request.sampling.max_tokens == AGENT_SHORT_CONTEXT_LENGTH - len(engine_request.prompt_ids)


@pytest.mark.parametrize(
    "fields", [{}, {"context_management": [{"type": "compaction"}]}], ids=["single-request", "agent-loop"]
)
def test_stream_error_event_has_flat_and_nested_fields(post, engine, fields):
    engine.set_response(["Hello", Pause(0.2), Fail(grpc.StatusCode.INVALID_ARGUMENT)])
    *_, error, failed_event = parse_response_events(post("/v1/responses", input="Hi", stream=True, **fields))
    assert error.error["code"] == error.code
    assert error.error["message"] == error.message
    assert failed_event.type == "response.failed"


def test_retryable_error_has_retry_headers(post, engine):
    engine.set_response([Fail(grpc.StatusCode.INTERNAL)])
    response = post("/v1/responses", input="Hi")
    assert response.status_code == 502
    assert response.headers["x-should-retry"] == "true"
    assert response.headers["retry-after"] == "1"


def test_model_list_includes_codex_catalog(stack):
    model_list = stack.http.get("/v1/models?client_version=1.0").json()
    catalog = {entry["slug"]: entry for entry in model_list["models"]}
    assert catalog.keys() == {entry["id"] for entry in model_list["data"]}
    assert catalog["short"]["context_window"] == AGENT_SHORT_CONTEXT_LENGTH
    assert catalog["short"]["apply_patch_tool_type"] == "freeform"
