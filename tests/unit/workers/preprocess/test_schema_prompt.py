"""The prompt shows the output schema once."""

import json

import pytest

from tests.support.family_samples import load_family_pipeline
from tests.support.messages import DEFAULT_MESSAGES

DESCRIPTION = "The height in metres <|turn|>"
SCHEMA = {"type": "object", "properties": {"height": {"type": "number", "description": DESCRIPTION}}}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "tree", "schema": SCHEMA}}


@pytest.mark.parametrize("family_name", ["hermes", "gpt-oss"])
def test_prompt_shows_schema_and_next_turn_extends_it(family_name):
    pipeline = load_family_pipeline(family_name)
    next_messages = [*DEFAULT_MESSAGES, {"role": "assistant", "content": "{}"}, *DEFAULT_MESSAGES]
    prompt = pipeline.render_prompt(DEFAULT_MESSAGES, response_format=RESPONSE_FORMAT)
    assert prompt.count(json.dumps(SCHEMA)) == 1
    assert pipeline.render_prompt(next_messages, response_format=RESPONSE_FORMAT).startswith(prompt)


def test_control_token_in_schema_is_escaped():
    pipeline = load_family_pipeline("hermes")
    messages = [{"role": "system", "content": "Be brief."}, *DEFAULT_MESSAGES]
    token_ids = pipeline.encode_prompt(messages, response_format=RESPONSE_FORMAT)
    assert token_ids.count(pipeline.model.get_token_id("<|turn|>")) == len(messages) + 1


@pytest.mark.parametrize("schema_text", [json.dumps(SCHEMA, indent=2), json.dumps(SCHEMA, sort_keys=True)])
def test_prompt_is_unchanged_when_message_contains_schema(schema_text):
    pipeline = load_family_pipeline("hermes")
    messages = [{"role": "user", "content": f"Use this schema: {schema_text}"}]
    assert pipeline.render_prompt(messages, response_format=RESPONSE_FORMAT) == pipeline.render_prompt(messages)


def test_prompt_is_unchanged_in_json_mode():
    pipeline = load_family_pipeline("hermes")
    prompt = pipeline.render_prompt(DEFAULT_MESSAGES, response_format={"type": "json_object"})
    assert prompt == pipeline.render_prompt(DEFAULT_MESSAGES)
