"""The JSON Schema keywords that constrain a value, and their valid values. Any other keyword is an annotation."""

import time
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from tokenbus.formats.json_schema import COMBINATOR_KEYWORDS, JSON_TYPES, Schema, resolve_ref
from tokenbus.formats.schema_budget import SchemaBudget, SchemaError
from tokenbus.schemas.errors import quote_text

if TYPE_CHECKING:
    from jsonschema_rs import Draft202012Validator

type AssertionValidator = Draft202012Validator

MAX_PATTERN_LENGTH = 4096
_MAX_COMPILED_PATTERN_BYTES = 2**20
_PATTERN_CACHE_SIZE = 64

COUNT_RANGES = (("minLength", "maxLength"), ("minItems", "maxItems"), ("minProperties", "maxProperties"))
BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
SUBSCHEMA_KEYWORDS = ("items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else")
SUBSCHEMA_LIST_KEYWORDS = (*COMBINATOR_KEYWORDS, "prefixItems")
SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_count(value: Any) -> bool:
    return _is_number(value) and 0 <= value < 2**63 and value == int(value)


def _is_string_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(element, str) for element in value)


def _is_type(value: object) -> bool:
    return all(name in JSON_TYPES for name in (value if isinstance(value, list) and value else [value]))


def _is_schema_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_schema, value))


def _is_schema_map(value: object) -> bool:
    return isinstance(value, dict) and all(map(_is_schema, value.values()))


# The keywords that have no subschema, each with a predicate for its value.
ASSERTION_KEYWORDS: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "const": lambda _: True,
    "enum": lambda value: isinstance(value, list) and bool(value),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "pattern": lambda value: isinstance(value, str),
    "format": lambda value: isinstance(value, str),
    "uniqueItems": lambda value: isinstance(value, bool),
    "required": _is_string_list,
    "dependentRequired": lambda value: isinstance(value, dict) and all(map(_is_string_list, value.values())),
    **dict.fromkeys(BOUND_KEYWORDS, _is_number),
    **{keyword: _is_count for keywords in COUNT_RANGES for keyword in keywords},
}
KEYWORDS: dict[str, Callable[[Any], bool]] = {
    **ASSERTION_KEYWORDS,
    "$ref": lambda value: isinstance(value, str),
    "nullable": lambda value: isinstance(value, bool),  # From OpenAPI 3.0.
    "minContains": _is_count,
    "maxContains": _is_count,
    **dict.fromkeys(SUBSCHEMA_KEYWORDS, _is_schema),
    **dict.fromkeys(SUBSCHEMA_LIST_KEYWORDS, _is_schema_list),
    **dict.fromkeys(SUBSCHEMA_MAP_KEYWORDS, _is_schema_map),
}


def check_keyword_value(keyword: str, value: object) -> None:
    """Raise SchemaError if `keyword` is one of KEYWORDS and `value` is not valid for it."""
    if keyword in KEYWORDS and not KEYWORDS[keyword](value):
        value_json = msgspec.json.encode(value).decode()
        raise SchemaError(f"the keyword `{keyword}` has the invalid value {quote_text(value_json)}")


def require_ref_target(schema: Schema, root: Schema) -> Schema | bool:
    """Return the target of the `$ref` in `schema`, or raise SchemaError if `root` does not have it."""
    target = resolve_ref(schema, root)
    if target is None:
        raise SchemaError(f"the `$ref` {quote_text(schema['$ref'])} is not a JSON Pointer to a subschema")
    return target


def compile_assertions(assertions: Schema) -> AssertionValidator:
    """Return a validator for `assertions`, which has only ASSERTION_KEYWORDS. Raise ValueError if one is invalid."""
    import jsonschema_rs  # Imported on first use, because only patterns and strict schemas need its memory.

    # RegexOptions selects the engine that matches in linear time, which has neither lookaround nor backreferences.
    pattern_options = jsonschema_rs.RegexOptions(size_limit=_MAX_COMPILED_PATTERN_BYTES)
    return jsonschema_rs.Draft202012Validator(
        assertions, validate_formats=True, pattern_options=pattern_options, retriever=_reject_retrieval
    )


def _reject_retrieval(uri: str) -> NoReturn:
    """Replace the library's default retriever, which reads files and URLs."""
    raise ValueError(f"{uri} is not in the schema")


def is_supported_pattern(pattern: str, budget: SchemaBudget) -> bool:
    """Return whether `pattern` is a valid regex within the size limits that can be matched in linear time."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        return False
    start_time = time.thread_time()
    is_supported = _can_compile_pattern(pattern)
    budget.charge_compile_time(start_time)
    return is_supported


@lru_cache(_PATTERN_CACHE_SIZE)
def _can_compile_pattern(pattern: str) -> bool:
    try:
        compile_assertions({"pattern": pattern})
    except ValueError:
        return False
    return True
