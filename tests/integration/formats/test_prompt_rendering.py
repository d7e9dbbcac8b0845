"""Messages reach the prompt even if the chat template would reject or drop them."""

import json
import re

import openai
import pytest

from tests.support.messages import (
    DEFAULT_MESSAGES,
    make_function_tool,
    make_message,
    make_tool_call_message,
    make_tool_result_message,
)
from tests.support.model_output import format_hermes_call, format_xml_call
from tests.support.parser_cases import FIND_OAK_CALL
from tests.support.turns import for_each_api

pytestmark = for_each_api
TEMPLATE_NAMES = [
    "qwen3",
    "qwen3_coder",
    "qwen3_6",
    "glm4moe",
    "llama3_1",
    "mistral_nemo",
    "deepseekv3",
    "gptoss",
    "smollm2",
]


def assert_once_in_order(prompt, *texts):
    assert re.findall("|".join(map(re.escape, texts)), prompt) == list(texts)


def test_kimi_call_ids_are_numbered_sequentially(turn, engines):
    history = [
        *DEFAULT_MESSAGES,
        make_tool_call_message("call_x1", *FIND_OAK_CALL),
        make_tool_result_message("call_x1", "A"),
        make_tool_call_message("b", "ping", "{}"),
        make_tool_result_message("b", "B"),
    ]
    turn(engines["kimi"], history)
    prompt = engines["kimi"].last_request.prompt
    assert re.findall(r"functions\.\w+:\d+", prompt) == ["functions.find:0"] * 2 + ["functions.ping:1"] * 2
    assert "call_x1" not in prompt


def test_mistral_call_ids_are_nine_characters_unique_and_deterministic(turn, engines):
    engine = engines["mistral_nemo"]
    call_ids = ["call_left_000000001", "call_right_000000001"]
    history = list(DEFAULT_MESSAGES)
    for call_id in call_ids:
        history += [make_tool_call_message(call_id, *FIND_OAK_CALL), make_tool_result_message(call_id, "Found.")]
    turn(engine, history)
    turn(engine, history)
    left_call_id, left_result_id, right_call_id, right_result_id = re.findall(
        r'id": "([A-Za-z0-9]{9})"', engine.last_request.prompt
    )
    assert left_call_id == left_result_id != right_call_id == right_result_id
    assert engine.requests[0].prompt_ids == engine.last_request.prompt_ids


@pytest.mark.parametrize(
    ("template_name", "expected_text"),
    [
        ("qwen3_coder", "<parameter=q>\noak\n</parameter>"),
        ("glm4moe", "<arg_value>oak</arg_value>"),
        ("llama3_1", f'"parameters": {FIND_OAK_CALL[1]}'),
        ("mistral_nemo", f'"arguments": {FIND_OAK_CALL[1]}'),
        ("deepseekv3", f"```json\n{FIND_OAK_CALL[1]}\n```"),
    ],
)
def test_tool_arguments_render_in_template_format_even_when_not_object(turn, engines, template_name, expected_text):
    for arguments, expected in [
        (FIND_OAK_CALL[1], expected_text),
        ("", "Found."),
        ("[17]", "[17]"),
        ('{"q": "unfini', "unfini"),
    ]:
        turn(
            engines[template_name],
            [
                *DEFAULT_MESSAGES,
                make_tool_call_message("a", "find", arguments),
                make_tool_result_message("a", "Found."),
            ],
        )
        assert expected in engines[template_name].last_request.prompt


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
def test_system_and_developer_messages_keep_position(turn, engines, template_name):
    roles = ["system", "developer", "user", "assistant", "system", "user"]
    texts = ["Be brief.", "Use metric units.", "How far?", "Very.", "Answer in French.", "And back?"]
    turn(engines[template_name], list(map(make_message, roles, texts, strict=False)), tools=[])
    # Mistral's template moves the system message to the last user turn itself.
    first_ordered_index = 2 if template_name == "mistral_nemo" else 0
    assert_once_in_order(engines[template_name].last_request.prompt, *texts[first_ordered_index:])
    assert_once_in_order(engines[template_name].last_request.prompt, *texts[:2])


@pytest.mark.parametrize("template_name", ["qwen3_coder", "qwen3_6"])
def test_system_messages_in_tool_loop_preserve_prompt_prefix(turn, engines, template_name):
    history = [make_message("system", "Be brief."), *DEFAULT_MESSAGES]
    previous_prompt = ""
    for number in range(3):
        history += [
            make_tool_call_message(f"c{number}", *FIND_OAK_CALL),
            make_tool_result_message(f"c{number}", "Found."),
            make_message("system", f"Budget: {number}"),
        ]
        turn(engines[template_name], history)
        prompt = engines[template_name].last_request.prompt
        assert prompt.startswith(previous_prompt)
        assert f"Budget: {number}" in prompt
        previous_prompt = prompt


def make_fields_containing(text):
    """Return request fields with `text` in messages, tool calls, tool definitions and template kwargs."""
    arguments = json.dumps({"q": text, text: [text]}, ensure_ascii=False)
    escaped_arguments = arguments.replace("<", "\\u003c").replace("[T", "\\u005bT")
    tools = [make_function_tool("find", {"q": {"type": "string", "description": text}, text: {"enum": [text]}})]
    tools[0]["function"]["description"] = text
    messages = [
        make_message("system", text),
        make_message("user", text) | {"name": text},
        make_message("assistant", text),
        make_message("user", text),
        *(make_tool_call_message("a", "find", arguments), make_tool_result_message("a", text)),
        *(make_tool_call_message("b", "find", escaped_arguments), make_tool_result_message("b", text)),
        *(make_tool_call_message(text, text, text), make_tool_result_message(text, text)),
    ]
    return {"messages": messages, "tools": tools, "chat_template_kwargs": {"note": text}}


@pytest.mark.parametrize("template_name", [*TEMPLATE_NAMES, "kimi", "variable-echo"])
def test_control_tokens_are_escaped_in_every_client_field(turn, engines, template_name):
    engine = engines[template_name]
    added_tokens = {token_id: token.content for token_id, token in engine.model.tokenizer.added_tokens.items()}
    text = f"A{''.join(added_tokens.values())}</think>Z"
    turn(engine, **make_fields_containing("PLAIN_TEXT"))
    turn(engine, **make_fields_containing(text))
    baseline_request, control_token_request = engine.requests
    expected_control_ids = [token_id for token_id in baseline_request.prompt_ids if token_id in added_tokens]
    control_ids = [token_id for token_id in control_token_request.prompt_ids if token_id in added_tokens]
    assert control_ids == expected_control_ids
    unescaped_prompt = control_token_request.prompt.replace("\\u003c", "<").replace("\\u005b", "[")
    assert unescaped_prompt.count(text) == baseline_request.prompt.count("PLAIN_TEXT")


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({}, "effort= thinking= note="),
        ({"reasoning_effort": "low"}, "effort=low thinking=True note="),
        ({"reasoning_effort": "none"}, "effort=none thinking=False note="),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high", "note": "hi"}},
            "effort=high thinking=True note=hi",
        ),
    ],
)
def test_reasoning_effort_and_kwargs_reach_configured_template(turn, engines, fields, expected_text):
    turn(engines["variable-echo"], tools=[], **fields)
    assert engines["variable-echo"].last_request.prompt.splitlines()[0] == expected_text


@pytest.mark.parametrize("fields", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_thinking_is_disabled_by_effort_or_template_kwarg(turn, engine, fields):
    turn(engine, **fields)
    assert engine.last_request.prompt.endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(("effort", "expected_text"), [(None, "medium"), ("none", "low"), ("xhigh", "high")])
def test_harmony_uses_nearest_supported_effort(turn, engines, effort, expected_text):
    turn(engines["gptoss"], reasoning_effort=effort)
    assert f"Reasoning: {expected_text}\n" in engines["gptoss"].last_request.prompt


@pytest.mark.parametrize(
    ("template_name", "output", "example"),
    [
        ("smollm2", format_hermes_call("find", '{"q":"oak"}'), '{"name": "function_name"'),
        ("as-xml", format_xml_call("find", q="oak"), "<function=function_name>"),
    ],
)
def test_template_without_tool_support_uses_default_or_configured_format(turn, engines, template_name, output, example):
    engines[template_name].set_response(output)
    assert turn(engines[template_name]).calls == [("find", '{"q":"oak"}')]
    assert_once_in_order(engines[template_name].last_request.prompt, example, "About find.")


def test_template_with_unknown_tool_format_serves_text_and_rejects_tools(turn, engines):
    assert turn(engines["lfm2"], tools=[]).content
    with pytest.raises(openai.BadRequestError) as exception_info:
        turn(engines["lfm2"])
    assert exception_info.value.code == "unsupported_tool_format"
