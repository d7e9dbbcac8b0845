"""`tokenbus up` on its defaults: the embedded engine and the default model."""

import json
from types import SimpleNamespace

import pytest

from tests.support.api_variants import RESPONSES_PATH, ApiVariant
from tests.support.messages import make_message, make_tool_call_message, make_tool_result_message
from tests.support.stack import Stack
from tests.support.turns import run_turn
from tokenbus.schemas.settings import DEFAULT_MODEL

pytestmark = [pytest.mark.embedded_engine, pytest.mark.timeout(900)]  # The first run downloads the model.

WEATHER_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER_FUNCTION = {"name": "get_weather", "description": "Get a city's weather"}
WEATHER_QUESTION = make_message("user", "What is the weather in Oslo?")
TOOL_OUTPUT = '{"celsius": 17}'
KV_BLOCK_SIZE = 16


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        yield stack


def test_second_turn_includes_history_and_reuses_kv_cache(stack, client):
    assert stack.list_models() == {DEFAULT_MODEL}
    api_variant = ApiVariant(RESPONSES_PATH, stream=True)
    options = {"temperature": 0, "output_limit": 24}

    events = list(api_variant.send_request(client, DEFAULT_MODEL, "What is the capital of Norway?", **options))
    first_response = api_variant.normalize_response(events)
    second_response = api_variant.send_prompt(
        client, DEFAULT_MODEL, "And of Sweden?", previous_response_id=events[-1].response.id, **options
    )

    assert first_response.content
    assert "Stockholm" in second_response.content
    history_tokens = first_response.prompt_tokens + first_response.completion_tokens
    assert second_response.prompt_tokens > history_tokens
    # The cache holds only full blocks, and the last sampled token is never part of one.
    assert second_response.cached_tokens == (history_tokens - 1) // KV_BLOCK_SIZE * KV_BLOCK_SIZE


def test_model_calls_tool_and_uses_result_in_openai_apis(client, api_variant):
    model = SimpleNamespace(name=DEFAULT_MODEL)
    tools = [{"type": "function", "function": WEATHER_FUNCTION | {"parameters": WEATHER_PARAMETERS}}]
    options = {"tools": tools, "tool_choice": "auto", "temperature": 0}

    ((name, arguments),) = run_turn(api_variant, client, model, [WEATHER_QUESTION], **options).calls
    assert (name, json.loads(arguments)) == ("get_weather", {"city": "Oslo"})

    history = [
        WEATHER_QUESTION,
        make_tool_call_message("call_1", name, arguments),
        make_tool_result_message("call_1", TOOL_OUTPUT),
    ]
    response = run_turn(api_variant, client, model, history, **options)
    assert response.finish_reason == "stop"
    assert "17" in response.content


@pytest.mark.parametrize("is_streamed", [False, True])
def test_model_calls_tool_and_uses_result_in_messages_api(stack, is_streamed):
    def create_message(messages):
        request = {
            "model": DEFAULT_MODEL,
            "max_tokens": 100,
            "messages": messages,
            "tools": [WEATHER_FUNCTION | {"input_schema": WEATHER_PARAMETERS}],
            "tool_choice": {"type": "auto"},
            "extra_body": {"temperature": 0},
        }
        if not is_streamed:
            return stack.anthropic.messages.create(**request)
        with stack.anthropic.messages.stream(**request) as stream:
            return stream.get_final_message()

    (tool_call,) = create_message([WEATHER_QUESTION]).content
    assert (tool_call.name, tool_call.input) == ("get_weather", {"city": "Oslo"})

    tool_result = {"type": "tool_result", "tool_use_id": tool_call.id, "content": TOOL_OUTPUT}
    response = create_message(
        [WEATHER_QUESTION, make_message("assistant", [tool_call]), make_message("user", [tool_result])]
    )
    assert response.stop_reason == "end_turn"
    assert "17" in response.content[0].text
