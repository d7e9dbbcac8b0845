"""The work on a schema is linear in its size, or the request is rejected."""

import json

import pytest

from bench.fuzz_formats import run_case
from tests.support import expensive_schemas
from tests.support.family_samples import load_family_pipeline
from tests.support.messages import DEFAULT_MESSAGES, make_function_tool
from tokenbus.formats import json_schema, schema_budget
from tokenbus.formats.type_coercion import get_parameter_types
from tokenbus.schemas.errors import ApiError
from tokenbus.workers.preprocess import harmony

# One family for each argument style.
for_each_style = pytest.mark.parametrize("family_name", ["hermes", "qwen-xml", "gemma-4"])


def build_forced_grammar(family_name, parameters):
    tools = [{"type": "function", "function": {"name": "find", "parameters": parameters}}]
    _, prompt = load_family_pipeline(family_name).preprocess(DEFAULT_MESSAGES, tools=tools, tool_choice="required")
    return prompt.structured_output.source


@pytest.mark.parametrize("make_schema", expensive_schemas.EXPENSIVE_SCHEMA_FACTORIES)
def test_parameter_types_visit_each_subschema_at_most_twice(monkeypatch, make_schema):
    visited_schemas = []
    resolve_ref = json_schema.resolve_ref

    def record_visit(schema, root):
        visited_schemas.append(schema)
        return resolve_ref(schema, root)

    monkeypatch.setattr(json_schema, "resolve_ref", record_visit)
    schema_json = json.dumps(make_schema(200))
    get_parameter_types(json.loads(schema_json))
    assert len(visited_schemas) <= 2 * schema_json.count("{")


def test_parameter_types_follow_reference_cycles():
    definitions = {
        "a": {"anyOf": [{"$ref": "#/$defs/b"}, {"type": "integer"}]},
        "b": {"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]},
    }
    schema = {"properties": {name: expensive_schemas.make_ref(name) for name in "ab"}, "$defs": definitions}
    assert get_parameter_types(schema) == {"a": ["null", "number"], "b": ["null", "number"]}


@for_each_style
@pytest.mark.parametrize(
    "make_schema", [expensive_schemas.make_ref_fan_out, expensive_schemas.make_optional_properties]
)
def test_grammar_size_grows_with_property_count_less_than_quadratically(family_name, make_schema):
    small_size, large_size = (len(build_forced_grammar(family_name, make_schema(count))) for count in (50, 200))
    assert large_size < 6 * small_size


@pytest.mark.parametrize("family_name", ["qwen-xml", "gemma-4"])
@pytest.mark.parametrize(
    "make_schema",
    [
        expensive_schemas.make_shared_any_of,
        expensive_schemas.make_shared_enum,
        expensive_schemas.make_shared_const,
        expensive_schemas.make_all_of_chain,
        expensive_schemas.make_wide_recursion,
    ],
)
def test_schema_that_expands_beyond_element_limit_is_rejected(monkeypatch, family_name, make_schema):
    monkeypatch.setattr(schema_budget, "MAX_SCHEMA_ELEMENTS", 3000)
    with pytest.raises(ApiError, match="more than 3000 elements"):
        build_forced_grammar(family_name, make_schema(100))


def test_output_schema_beyond_element_limit_is_rejected():
    schema = {"enum": list(range(schema_budget.MAX_SCHEMA_ELEMENTS))}
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    with pytest.raises(ApiError, match="more than 50000 elements"):
        load_family_pipeline("hermes").preprocess(DEFAULT_MESSAGES, response_format=response_format)


def test_patterns_beyond_compile_time_limit_are_rejected(monkeypatch):
    monkeypatch.setattr(schema_budget, "MAX_COMPILE_SECONDS", 0)
    with pytest.raises(ApiError, match="`pattern` keywords and grammars take more than 0 s"):
        build_forced_grammar("hermes", expensive_schemas.make_large_patterns(20))


def test_deeply_nested_unquoted_key_arguments_are_rejected():
    schema = {"type": "string"}
    for _ in range(60):
        schema = {"type": "array", "items": schema}
    with pytest.raises(ApiError, match="more than 50 levels"):
        build_forced_grammar("gemma-4", {"properties": {"p": schema}})


@for_each_style
def test_null_and_legacy_keyword_values_are_omitted(family_name):
    legacy_schema = {"type": "array", "maxItems": None, "items": [{}], "required": True}
    expected_grammar = build_forced_grammar(family_name, {"properties": {"p": {"type": "array"}}})
    assert build_forced_grammar(family_name, {"properties": {"p": legacy_schema}}) == expected_grammar


@for_each_style
def test_invalid_keyword_value_is_rejected_by_name(family_name):
    with pytest.raises(ApiError, match="`minItems` has the invalid value"):
        build_forced_grammar(family_name, {"properties": {"p": {"type": "array", "minItems": "1"}}})


def test_harmony_library_receives_no_long_run_and_prompt_is_unchanged(monkeypatch):
    pipeline = load_family_pipeline("gpt-oss")
    text = "a" * 499 + "\r\n" + "橋" * 3000
    tools = [make_function_tool("find", {text: {"type": "string", "description": text, "enum": [text]}}, [text])]
    prompt = pipeline.render_prompt(DEFAULT_MESSAGES, tools=tools)
    assert "橋" * 501 not in json.dumps(harmony._describe_tool(tools[0]).parameters, ensure_ascii=False)
    monkeypatch.setattr(harmony, "_MAX_RUN_LENGTH", 10**6)
    assert pipeline.render_prompt(DEFAULT_MESSAGES, tools=tools) == prompt


def test_harmony_rejects_long_run_of_empty_containers():
    tools = [make_function_tool("find", {"p": {"default": [[]] * 1000}})]
    with pytest.raises(ApiError, match="2000 consecutive punctuation"):
        load_family_pipeline("gpt-oss").preprocess(DEFAULT_MESSAGES, tools=tools)


def test_fuzzer_runs_every_target_without_findings(monkeypatch):
    monkeypatch.setattr("bench.fuzz_formats.FAMILY_NAMES", ["hermes", "qwen-xml", "gemma-4"])
    monkeypatch.setattr("bench.fuzz_formats.LARGE_INPUT_PROBABILITY", 0)
    monkeypatch.setattr("bench.fuzz_formats.MAX_CASE_SECONDS", float("inf"))
    assert set(map(run_case, range(100))) == {("grammar", None), ("parser", None), ("validator", None)}
