"""A malformed schema or extreme text is served or rejected, and never crashes or blocks the worker."""

import contextlib
import random

import pytest

from tests.support.messages import DEFAULT_MESSAGES, make_function_tool
from tests.support.pipeline import load_template_pipeline
from tokenbus.schemas.errors import ApiError

SCHEMA_KEYWORDS = "type properties required items enum const anyOf oneOf allOf $ref pattern minLength maxItems default"
LEAF_VALUES = ["string", "object", "array", "integer", "#", "", None, True, -1, 1.5, [], {}, ["string", "null"]]


def make_random_schema(rng, depth):
    if not depth or rng.random() < 0.3:
        return rng.choice(LEAF_VALUES)
    if rng.random() < 0.2:
        return [make_random_schema(rng, depth - 1)]
    return {key: make_random_schema(rng, depth - 1) for key in rng.sample(SCHEMA_KEYWORDS.split(), 3)}


@pytest.mark.parametrize("template_name", ["qwen3_coder", "gptoss", "llama3_1", "gemma4"])
def test_prompt_builder_raises_only_api_error_when_schema_is_malformed(template_name):
    rng = random.Random(1)
    for _ in range(300):
        with contextlib.suppress(ApiError):
            load_template_pipeline(template_name).preprocess(
                DEFAULT_MESSAGES,
                tools=[make_function_tool("find", {"q": make_random_schema(rng, 3)})],
                tool_choice="required",
            )


def make_nested_array_schema(depth):
    return {"type": "array", "items": make_nested_array_schema(depth - 1)} if depth else {"type": "integer"}


@pytest.mark.parametrize(
    "properties",
    [{"q": make_nested_array_schema(15)}, {f"k{index}": {"$ref": "#"} for index in range(4)}],
    ids=["deep", "wide"],
)
def test_prompt_builder_rejects_schema_when_grammar_would_be_too_large(properties):
    with pytest.raises(ApiError, match="too large"):
        load_template_pipeline("gemma4").preprocess(
            DEFAULT_MESSAGES, tools=[make_function_tool("find", properties)], tool_choice="required"
        )


def test_harmony_renders_message_with_very_long_run_of_one_character():
    text = f"a{' ' * 1_100_000}b"
    _, prompt = load_template_pipeline("gptoss").preprocess([{"role": "user", "content": text}])
    assert prompt.character_count > len(text)


def test_harmony_rejects_tool_when_it_cannot_be_rendered():
    schema = {"default": 10**400}
    with pytest.raises(ApiError, match="Harmony"):
        load_template_pipeline("gptoss").preprocess(DEFAULT_MESSAGES, tools=[make_function_tool("find", {"q": schema})])
