"""Arguments that cannot be parsed never become valid JSON, with which a client would run the tool."""

import json

import pytest

from tests.support.family_samples import load_family_pipeline
from tests.support.messages import make_function_tool


def parse_arguments(family_name, output):
    pipeline = load_family_pipeline(family_name)
    chunks = [[token_id] for token_id in pipeline.model.encode(output)]
    (call,) = pipeline.parse_output(chunks, tools=[make_function_tool("find", {})])["message"]["tool_calls"]
    return call["function"]["arguments"]


@pytest.mark.parametrize(
    ("family_name", "output"),
    [
        ("hermes", '<tool_call>\n{"name": "find", "args": {"q": "oak"}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"q": "oak", "name": "find"}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "find", arguments: {"q": "oak"}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "find" "arguments": {"q": "oak"}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "find", "arguments": }\n</tool_call>'),
        ("llama-3", '{"name": "find", "parameters": '),
        ("qwen-xml", '<tool_call>\n<function=find>\n{"q": "oak"}\n</function>\n</tool_call>'),
        ("qwen-xml", "<tool_call>\n<function=find>\n<q>oak</q>\n</function>\n</tool_call>"),
        ("glm-4.7", '<tool_call>find{"q": "oak"}</tool_call>'),
    ],
)
def test_unparsable_arguments_are_nonempty_invalid_json(family_name, output):
    arguments = parse_arguments(family_name, output)
    assert arguments.strip()  # Clients read an empty string as `{}`.
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


@pytest.mark.parametrize(
    ("family_name", "output"),
    [
        ("hermes", '<tool_call>\n{"name": "find", "id": "1"}\n</tool_call>'),
        ("qwen-xml", "<tool_call>\n<function=find>\n</function>\n</tool_call>"),
        ("glm-4.7", "<tool_call>find</tool_call>"),
    ],
)
def test_call_without_arguments_has_empty_object(family_name, output):
    assert parse_arguments(family_name, output) == "{}"
