"""An assistant turn that a published chat template renders parses back to the same turn."""

import json
import random

import pytest

from tests.support.family_samples import read_documented_families
from tests.support.messages import DEFAULT_MESSAGES, make_function_tool
from tests.support.pipeline import load_template_pipeline, parse_choice_calls, split_randomly
from tests.support.templates import list_template_names
from tokenbus.formats.families import FAMILIES, REASONING_FORMATS
from tokenbus.schemas.errors import ApiError
from tokenbus.workers.preprocess.escaping import find_common_prefix

REASONING = "First, a thought: 1 < 2.\n\nThen another."
ARGUMENTS = {
    "code": "1.10",
    "text": '  "Łódź" & <b>橋</b>\\n\n\t{"a": [1,\n',
    "n": -12,
    "on": True,
    "tag": "42",
    "opt": {"depth": 3, "names": ["a b", "c"], "none": None},
}
TOOLS = [
    make_function_tool(
        "save",
        {
            "code": {"type": "string"},
            "text": {"type": "string", "description": "Any text."},
            "n": {"type": "integer"},
            "on": {"type": "boolean"},
            "tag": {"type": ["string", "null"]},
            "opt": {"anyOf": [{"type": "object"}, {"type": "null"}]},
        },
    ),
    make_function_tool("ping", {}),
]
REQUEST_FIELDS = {"tools": TOOLS, "reasoning_effort": "high"}
TEMPLATE_NAMES = [name for name in list_template_names() if "training" not in name]


def render_model_output(pipeline, calls):
    """Return the text that a model would generate for `calls`, taken from the template's rendering of them."""
    tool_calls = [
        {"id": f"call_{index}", "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    turn = {"role": "assistant", "reasoning_content": REASONING, "tool_calls": tool_calls}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in tool_calls]
    generation_prompt = pipeline.render_prompt(DEFAULT_MESSAGES, **REQUEST_FIELDS)
    full_prompt = pipeline.render_prompt([*DEFAULT_MESSAGES, turn, *results], **REQUEST_FIELDS)
    profile = pipeline.prompt_builder.profile
    family = FAMILIES[profile.family]
    output = full_prompt[len(find_common_prefix(generation_prompt, full_prompt)) : full_prompt.index("Done.")]
    if REASONING not in output:
        # The template omits reasoning from the history, so take only the calls.
        call_marker = family.trigger if "".join(family.section_open) else ""
        call_marker = call_marker or family.call_open or '{"name"'
        start = full_prompt.index(call_marker, full_prompt.rindex("Go."))
        output = full_prompt[start : full_prompt.index("Done.")]
        _, prompt = pipeline.preprocess(DEFAULT_MESSAGES, **REQUEST_FIELDS)
        if prompt.parser_config.start_state == "reasoning":
            output = REASONING_FORMATS[profile.reasoning_format].close + output
    end_marker = "".join(family.section_close or family.call_close).strip() or "}"
    return output[: output.rindex(end_marker) + len(end_marker)]


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
def test_parser_recovers_assistant_turn_rendered_by_published_template(template_name):
    pipeline = load_template_pipeline(template_name)
    documented_family = read_documented_families().get(template_name)
    profile = pipeline.prompt_builder.profile
    if profile.family is None:
        assert documented_family == "refused"
        with pytest.raises(ApiError, match="format that tokenbus does not know"):
            pipeline.render_prompt(DEFAULT_MESSAGES, tools=TOOLS)
        return
    assert documented_family == ("built-in" if profile.capabilities.text_call_family else profile.family)
    prompt = pipeline.render_prompt(DEFAULT_MESSAGES, **REQUEST_FIELDS)
    for function in (tool["function"] for tool in TOOLS):
        assert function["name"] in prompt and function["description"] in prompt
    calls = [("save", ARGUMENTS), ("ping", {})]
    if FAMILIES[profile.family].single_call_only:
        calls = calls[:1]
    output = render_model_output(pipeline, calls)
    rng = random.Random(template_name)
    ids = pipeline.model.encode(output)
    for chunks in ([ids], [[token_id] for token_id in ids], *(split_randomly(ids, rng) for _ in range(5))):
        choice = pipeline.parse_output(chunks, **REQUEST_FIELDS)
        assert parse_choice_calls(choice) == calls, output
        assert choice["message"].get("reasoning_content") == (REASONING if REASONING in output else None), output
        assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls"), output


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
def test_prompt_contains_each_message_once_in_order_when_roles_do_not_alternate(template_name):
    pipeline = load_template_pipeline(template_name)
    tool_calls = [
        {"id": f"c{index}", "function": {"name": "ping", "arguments": f'{{"q": "Arg{index}."}}'}} for index in range(2)
    ]
    tool_loop = [
        {"role": "assistant", "content": "Looking.", "tool_calls": tool_calls},
        {"role": "tool", "tool_call_id": "c1", "content": "Second."},
        {"role": "tool", "tool_call_id": "c0", "content": "First."},
        {"role": "system", "content": "Budget."},
    ]
    earlier_messages = [
        ("system", "Rules."),
        ("developer", "Units."),
        ("assistant", "Welcome."),
        ("user", "One."),
        ("user", "Two."),
    ]
    later_messages = [
        ("user", "Three."),
        ("assistant", "Answer </think> whole."),
        ("system", "French."),
        ("user", "Four."),
    ]
    has_tools = pipeline.prompt_builder.profile.family is not None
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}]} for role, text in earlier_messages + later_messages
    ]
    if has_tools:
        messages[len(earlier_messages) : len(earlier_messages)] = tool_loop
    prompt = pipeline.render_prompt(messages, tools=TOOLS if has_tools else None)
    tool_loop_texts = ["Looking.", "First.", "Second.", "Budget."] if has_tools else []
    texts = [*(text for _, text in earlier_messages), *tool_loop_texts, *(text for _, text in later_messages)]
    assert [prompt.count(text) for text in texts] == [1] * len(texts), prompt
    assert sorted(texts, key=prompt.index) == texts, prompt
    assert not has_tools or prompt.index("Arg0.") < prompt.index("Arg1.")
