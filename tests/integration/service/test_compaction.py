"""The served model summarizes the history, on request or above a token threshold."""

import pytest
from openai.types.responses import CompactedResponse

from tests.support.messages import dump_output_items, make_user_message
from tests.support.model_output import TOOL_RESULT_MARKER, format_tool_call
from tests.support.raw_http import assert_error_response
from tests.support.response_parsing import get_output_types, parse_strict_json
from tests.support.stack_options import AGENT_SHORT_CONTEXT_LENGTH

SUMMARY_INSTRUCTION = "Write a summary"
SUMMARY = "They spoke of trees."
DEVELOPER_MESSAGE = {"role": "developer", "content": "Be brief."}
HISTORY = [DEVELOPER_MESSAGE, make_user_message("An old question."), {"role": "assistant", "content": "An old answer."}]


@pytest.fixture(autouse=True)
def script_summary_responses(stack):
    for engine in stack.engines:
        engine.set_response(SUMMARY, prompt_contains=SUMMARY_INSTRUCTION)


def is_compacted(prompt):
    """Return True if `prompt` has SUMMARY and DEVELOPER_MESSAGE but none of the other messages of HISTORY."""
    return SUMMARY in prompt and "Be brief." in prompt and "An old" not in prompt


def make_compaction_config(threshold):
    return [{"type": "compaction", "compact_threshold": threshold}]


def test_compact_route_returns_items_that_replace_history(create_valid_response, client, engine):
    for fields in ({"input": HISTORY}, {"previous_response_id": create_valid_response(HISTORY).id}):
        compacted_response = client.responses.compact(model=engine.name, **fields)
        assert get_output_types(compacted_response) == ["message", "compaction"]
        assert "An old answer." in engine.last_request.prompt
        create_valid_response([*compacted_response.to_dict(warnings=False)["output"], make_user_message("Go on.")])
        assert is_compacted(engine.last_request.prompt)


def test_compact_route_returns_sdk_type(post):
    # CompactedResponse cannot represent the developer messages that compaction keeps, so the input omits them.
    compacted_response = parse_strict_json(CompactedResponse, post("/v1/responses/compact", input=HISTORY[1:]))
    assert get_output_types(compacted_response) == ["compaction"]


def test_compaction_trigger_item_produces_compaction_item(create_valid_response, engine, stream):
    response = create_valid_response([*HISTORY, {"type": "compaction_trigger"}], stream=stream)
    assert get_output_types(response) == ["compaction"]
    create_valid_response("Go on.", previous_response_id=response.id)
    assert is_compacted(engine.last_request.prompt)


def test_compaction_starts_above_threshold_and_keeps_last_user_message(create_valid_response, client, engine, stream):
    items = [*HISTORY, make_user_message("A new question.")]
    token_count = client.responses.input_tokens.count(model=engine.name, input=items).input_tokens
    response = create_valid_response(items, context_management=make_compaction_config(token_count), stream=stream)
    assert get_output_types(response) == ["message"]
    response = create_valid_response(items, context_management=make_compaction_config(token_count - 1), stream=stream)
    assert get_output_types(response) == ["compaction", "message"]
    assert is_compacted(engine.last_request.prompt)
    assert "A new question." in engine.last_request.prompt


def test_compaction_keeps_text_and_attachment_of_last_user_message(create_valid_response, engine):
    file_part = {"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,T2FrLg=="}
    response = create_valid_response(
        [*HISTORY, make_user_message([{"type": "input_text", "text": "A new question."}, file_part])],
        context_management=make_compaction_config(1),
    )
    assert is_compacted(engine.last_request.prompt)
    assert "A new question." in engine.last_request.prompt
    assert "Oak." in engine.last_request.prompt
    create_valid_response([*dump_output_items(response), make_user_message("Go on.")])
    assert "Oak." in engine.last_request.prompt


def test_compaction_succeeds_when_history_exceeds_context(create_valid_response, short_context_engine):
    response = create_valid_response(
        [DEVELOPER_MESSAGE, *HISTORY[1:] * 60, make_user_message("New.")],
        model=short_context_engine.name,
        context_management=make_compaction_config(None),
    )
    assert get_output_types(response) == ["compaction", "message"]
    summary_prompt_length = len(short_context_engine.requests[0].prompt_ids)
    assert AGENT_SHORT_CONTEXT_LENGTH / 2 < summary_prompt_length < AGENT_SHORT_CONTEXT_LENGTH


def test_compaction_runs_between_steps_of_mcp_loop(create_valid_response, engine, mcp_server):
    engine.reset()
    engine.set_response(format_tool_call("shop__price"))
    fields = {"tools": [mcp_server.make_tool_spec(allowed_tools=["price"])], "max_tool_calls": 1}
    create_valid_response("Price?", **fields)
    token_count = len(engine.requests[0].prompt_ids)
    engine.set_response(SUMMARY, prompt_contains=TOOL_RESULT_MARKER)
    engine.set_response("Done.", prompt_contains=SUMMARY)
    response = create_valid_response("Price?", context_management=make_compaction_config(token_count), **fields)
    assert get_output_types(response) == ["mcp_list_tools", "mcp_call", "compaction", "message"]


def test_compaction_fails_on_empty_summary_or_undecodable_item(post, engine):
    engine.set_response("", prompt_contains=SUMMARY_INSTRUCTION)
    assert assert_error_response(post("/v1/responses/compact", input=HISTORY), 502)["code"] == "empty_summary"
    assert_error_response(post("/v1/responses", input=[{"type": "compaction", "encrypted_content": "foreign"}]), 400)


def make_tool_loop(results):
    """Return input items: a user message, then a function call and its output for each of `results`."""
    pairs = (
        [{"call_id": f"c{index}", "name": "find", "arguments": "{}"}, {"call_id": f"c{index}", "output": result}]
        for index, result in enumerate(results)
    )
    return [make_user_message("The task."), *(item for pair in pairs for item in pair)]


def test_compaction_summarizes_task_and_latest_results_when_tool_loop_exceeds_context(client, short_context_engine):
    client.responses.compact(
        model=short_context_engine.name, input=make_tool_loop(f"Result {index}." for index in range(60))
    )
    summary_prompt = short_context_engine.last_request.prompt
    assert "The task." in summary_prompt
    assert "Result 0." not in summary_prompt
    assert "Result 59." in summary_prompt


def test_compaction_keeps_every_unanswered_user_message(create_valid_response, engine):
    create_valid_response(
        [*HISTORY, make_user_message("First part."), make_user_message("Second part."), DEVELOPER_MESSAGE],
        context_management=make_compaction_config(1),
    )
    assert is_compacted(engine.last_request.prompt)
    assert "First part.\n\nSecond part." in engine.last_request.prompt


def test_summary_prompt_keeps_start_and_end_of_oversized_tool_result(create_valid_response, short_context_engine):
    *earlier_items, result = make_tool_loop(["Start. " + "word " * 2000 + "End."])
    first_response = create_valid_response(earlier_items, model=short_context_engine.name)
    create_valid_response(
        [result],
        model=short_context_engine.name,
        previous_response_id=first_response.id,
        context_management=make_compaction_config(None),
    )
    summary_prompt = short_context_engine.requests[1].prompt
    assert [summary_prompt.count(text) for text in ("The task.", "Start.", "End.", SUMMARY_INSTRUCTION)] == [1] * 4
