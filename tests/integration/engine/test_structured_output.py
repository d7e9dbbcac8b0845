"""Structured output with the embedded engine and the default model."""

import json

import openai
import pytest

from tests.support.api_variants import API_VARIANTS
from tests.support.messages import make_function_tool, make_message, make_named_tool_choice
from tests.support.stack import Stack
from tests.support.turns import run_turn
from tokenbus.schemas.settings import DEFAULT_MODEL

pytestmark = [pytest.mark.embedded_engine, pytest.mark.timeout(900)]  # The first run downloads the model.

WEATHER_PROPERTIES = {"city": {"type": "string", "maxLength": 12}, "unit": {"enum": ["C", "F"]}}
WEATHER_TOOL = make_function_tool("weather", WEATHER_PROPERTIES, WEATHER_PROPERTIES, additionalProperties=False)
USER_MESSAGES = [make_message("user", "What is the weather in Paris?")]
SEEDS = range(3)


class DefaultModel:
    name = DEFAULT_MODEL


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        yield stack


def sample_turn(client, seed, **fields):
    api_variant = API_VARIANTS[seed % len(API_VARIANTS)]
    return run_turn(api_variant, client, DefaultModel, messages=USER_MESSAGES, seed=seed, temperature=1, **fields)


def make_response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "weather", "schema": schema}}


def assert_matches_weather_schema(text):
    weather = json.loads(text)
    assert weather.keys() == WEATHER_PROPERTIES.keys() and len(weather["city"]) <= 12 and weather["unit"] in ("C", "F")


@pytest.mark.parametrize("seed", SEEDS)
def test_named_tool_choice_produces_valid_tool_call(client, seed):
    turn = sample_turn(
        client,
        seed,
        tools=[make_function_tool("ping", {}), WEATHER_TOOL],
        tool_choice=make_named_tool_choice("weather"),
    )
    ((name, arguments),) = turn.calls
    assert (name, turn.content, turn.finish_reason) == ("weather", "", "tool_calls")
    assert_matches_weather_schema(arguments)


@pytest.mark.parametrize("seed", SEEDS)
def test_json_schema_format_produces_valid_content(client, seed):
    response_format = make_response_format(WEATHER_TOOL["function"]["parameters"])
    turn = sample_turn(client, seed, tools=[], response_format=response_format)
    assert_matches_weather_schema(turn.content)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "a"}, "type"),
    ],
)
def test_unsupported_schema_returns_400_with_reason(client, schema, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        sample_turn(client, seed=1, tools=[], response_format=make_response_format(schema))
