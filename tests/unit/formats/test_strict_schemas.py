"""Each keyword of a strict schema is checked or rejected, and engines receive only the keywords that they support."""

import json

import pytest

from tests.support.expensive_schemas import make_doubling_refs
from tokenbus.formats import schema_validator
from tokenbus.formats.schema_budget import SchemaBudget, SchemaError
from tokenbus.formats.schema_subset import reduce_schema
from tokenbus.formats.schema_validator import check_strict_schema, find_violation
from tokenbus.schemas.request import INPUT_GRAMMAR_KEYWORD

STRING = {"type": "string"}
# Its start terminal expands to 500**9 characters.
EXPONENTIAL_LARK = "start: T0\n" + "".join(f"T{index}:{f' T{index + 1}' * 500}\n" for index in range(9)) + 'T9: "x"'


def make_grammar_schema(syntax, definition):
    return {INPUT_GRAMMAR_KEYWORD: {"syntax": syntax, "definition": definition}}


@pytest.mark.parametrize(
    ("schema", "valid_value", "invalid_value", "expected_message"),
    [
        ({"uniqueItems": True}, [1, True], [{"a": 1}, {"a": 1.0}], "`uniqueItems`"),
        ({"multipleOf": 0.1}, 0.3, 0.35, "`multipleOf`"),
        ({"format": "uri"}, "https://example.com/a", "example", "`format`"),
        ({"format": "date"}, "2024-02-29", "2023-02-29", "`format`"),
        ({"pattern": "^(a+)+$", "maxLength": 2}, "aa", "aaa", "`maxLength`"),
        ({"pattern": "^(a+)+$"}, "aa", "a" * 99 + "b", "`pattern`"),
        ({"type": "string", "nullable": True}, None, 1, "`type`"),
        ({"required": ["a", "a"]}, {"a": 1}, {}, "`required`"),
        ({"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}, "`dependentRequired`"),
        ({"dependentSchemas": {"a": False}}, {"b": 1}, {"a": 1}, "`dependentSchemas`"),
        ({"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}, "'$.ab' violates `propertyNames`"),
        ({"patternProperties": {"^a": STRING}, "additionalProperties": False}, {"ab": ""}, {"b": ""}, "`additionalP"),
        ({"patternProperties": {"^a": STRING}, "properties": {"a": {}}}, {"a": ""}, {"a": 1}, "'$.a' violates `type`"),
        ({"prefixItems": [STRING], "items": False}, [""], ["", ""], "'$[1]' violates `items`"),
        ({"contains": STRING}, [1, ""], [1], "`contains`"),
        ({"contains": STRING, "minContains": 0, "maxContains": 1}, [], ["", ""], "`maxContains`"),
        ({"allOf": [STRING, {"enum": ["a", 1]}]}, "a", 1, "`type`"),
        ({"anyOf": [STRING, {"type": "null"}]}, None, 1, "`anyOf`"),
        ({"oneOf": [{"minimum": 1}, {"maximum": 2}]}, 3, 2, "`oneOf`"),
        ({"not": STRING}, 1, "", "`not`"),
        ({"if": STRING, "then": {"const": "a"}, "else": {"const": 1}}, 1, "b", "`const`"),
        ({"type": "array", "items": {"$ref": "#"}, "$ref": "#"}, [[]], [[], [1]], "'$[1][0]' violates `type`"),
        (make_doubling_refs(50), {"p0": ""}, {"p0": 1}, "`anyOf`"),
        (make_grammar_schema("regex", "[a-zé]+"), "é" * 99, "a1", "the tool's grammar"),
        (make_grammar_schema("lark", 'start: "(" start? ")"'), "(())", "(()", "the tool's grammar"),
    ],
)
def test_validator_names_violated_keyword(schema, valid_value, invalid_value, expected_message):
    check_strict_schema(schema, SchemaBudget())
    assert find_violation(schema, json.dumps(valid_value)) is None
    assert expected_message in find_violation(schema, json.dumps(invalid_value))


def test_validator_reports_invalid_json_and_timeout(monkeypatch):
    assert "not valid JSON" in find_violation({}, '{"a": ')
    monkeypatch.setattr(schema_validator, "MAX_VALIDATION_SECONDS", -1)
    assert "takes more than" in find_violation({}, "1")


@pytest.mark.parametrize(
    ("subschema", "expected_message"),
    [
        ({"unevaluatedProperties": False}, "`unevaluatedProperties` is not supported"),
        ({"minLength": "1"}, "`minLength` has the invalid value"),
        ({"type": "dict"}, "`type` has the invalid value"),
        ({"$ref": "other.json"}, "`\\$ref` 'other.json'"),
        ({"$ref": "#anchor"}, "`\\$ref` '#anchor'"),
        ({"pattern": "(?!a)"}, "in `pattern`"),
        ({"patternProperties": {"(": {}}}, "in `patternProperties`"),
        (make_grammar_schema("lark", "start: missing"), "`definition` is invalid"),
        (make_grammar_schema("regex", "a" * 20_001), "more than 20000 characters"),
        (make_grammar_schema("lark", EXPONENTIAL_LARK), "takes more than 0.1 s to compile"),
        (make_grammar_schema(None, "a"), "`syntax`"),
    ],
)
def test_strict_schema_is_rejected_by_keyword_name(subschema, expected_message):
    with pytest.raises(SchemaError, match=expected_message):
        check_strict_schema({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": subschema}}, SchemaBudget())


@pytest.mark.parametrize(
    ("schema", "expected_schema"),
    [
        ({"type": "array", "uniqueItems": True, "contains": STRING}, {"type": "array"}),
        ({"items": {"type": "integer", "multipleOf": 2}}, {"items": {"type": "integer"}}),
        ({"format": "path", "maxLength": 3, "description": "A path."}, {"maxLength": 3}),
        ({"format": "date", "maxLength": 10}, {"format": "date"}),
        ({"pattern": "^a+$", "minLength": 2}, {"pattern": "^a+$"}),
        ({"pattern": "(?!a)", "minLength": 2}, {"minLength": 2}),
        ({"minItems": 2.0, "maxItems": 1, "maximum": 1e30, "maxLength": 10**9}, {"minItems": 2}),
        ({"patternProperties": {"a": {}, "b": {}}, "propertyNames": STRING}, {"additionalProperties": True}),
        ({"properties": {"multipleOf": STRING}}, {"properties": {"multipleOf": STRING}}),
        ({"properties": {}, "required": ["a"]}, {"properties": {"a": {}}, "required": ["a"]}),
        (
            {"allOf": [{"properties": {"a": STRING}, "required": ["a"]}, {"properties": {"b": STRING}}]},
            {"properties": {"a": STRING, "b": STRING}, "required": ["a"]},
        ),
        (
            {"items": {"$ref": "#/$defs/used"}, "$defs": {"used": STRING, "unused": STRING}},
            {"items": {"$ref": "#/$defs/d0"}, "$defs": {"d0": STRING}},
        ),
    ],
)
def test_reduced_schema_has_only_supported_keywords(schema, expected_schema):
    assert reduce_schema(schema, schema, SchemaBudget()) == expected_schema


def test_uri_format_is_reduced_to_pattern():
    schema = reduce_schema({"format": "uri"}, {}, SchemaBudget())
    assert schema.keys() == {"pattern"}
    assert find_violation(schema, '"https://example.com/a%20b?c=d#e"') is None
    assert find_violation(schema, '"example"')
