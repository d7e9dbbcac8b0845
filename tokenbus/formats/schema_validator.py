"""Validates finished output against a strict schema, and rejects a strict schema that it could not fully check.

jsonschema_rs checks the assertion keywords of each subschema. Subschemas are applied here, because the library cannot
be interrupted, and nested references can take it exponential time.
"""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from tokenbus.formats.input_grammar import check_input_grammar, matches_input_grammar
from tokenbus.formats.json_schema import Schema, resolve_ref
from tokenbus.formats.schema_budget import SchemaBudget, SchemaError
from tokenbus.formats.schema_keywords import (
    ASSERTION_KEYWORDS,
    MAX_PATTERN_LENGTH,
    SUBSCHEMA_KEYWORDS,
    SUBSCHEMA_LIST_KEYWORDS,
    SUBSCHEMA_MAP_KEYWORDS,
    AssertionValidator,
    check_keyword_value,
    compile_assertions,
    is_supported_pattern,
    require_ref_target,
)
from tokenbus.schemas.errors import quote_text
from tokenbus.schemas.request import INPUT_GRAMMAR_KEYWORD

MAX_VALIDATION_SECONDS = 0.5
_UNSUPPORTED_KEYWORDS = frozenset(
    ("unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef", "dependencies", "additionalItems")
)


def check_strict_schema(root: Schema, budget: SchemaBudget) -> None:
    """Raise a SchemaError that names the keyword, unless `find_violation` can check every keyword of `root`."""
    visited_ids = set()
    stack: list[object] = [root]
    while stack:
        schema = stack.pop()
        if not isinstance(schema, dict) or id(schema) in visited_ids:
            continue
        visited_ids.add(id(schema))
        budget.charge_schema(schema)
        for keyword, value in schema.items():
            _check_keyword(keyword, value, budget)
            if keyword in SUBSCHEMA_KEYWORDS:
                stack.append(value)
            elif keyword in SUBSCHEMA_LIST_KEYWORDS:
                stack += value
            elif keyword in SUBSCHEMA_MAP_KEYWORDS:
                stack += value.values()
        if "$ref" in schema:
            stack.append(require_ref_target(schema, root))


def _check_keyword(keyword: str, value: Any, budget: SchemaBudget) -> None:
    if keyword in _UNSUPPORTED_KEYWORDS:
        raise SchemaError(f"the keyword `{keyword}` is not supported in a strict schema")
    check_keyword_value(keyword, value)
    if keyword in ("pattern", "patternProperties"):
        for pattern in [value] if keyword == "pattern" else value:
            if not is_supported_pattern(pattern, budget):
                raise SchemaError(
                    f"the regex {quote_text(pattern)} in `{keyword}` is invalid, uses lookaround or a backreference,"
                    f" or is too large (over {MAX_PATTERN_LENGTH} characters, or 1 MiB when compiled)"
                )
    elif keyword == INPUT_GRAMMAR_KEYWORD:
        check_input_grammar(value, budget)


def find_violation(root: Schema, json_text: str) -> str | None:
    """Return how `json_text` violates `root`, which has passed `check_strict_schema`, or None if it is valid."""
    try:
        violation = _Validator(root).find_violation(root, msgspec.json.decode(json_text))
    except msgspec.DecodeError as error:
        return f"it is not valid JSON ({error})"
    except RecursionError:
        return "its values or the schema's references are nested too deeply to validate"
    except TimeoutError:
        return f"its validation takes more than {MAX_VALIDATION_SECONDS} s"
    if violation is None:
        return None
    constraint = "the tool's grammar" if violation.keyword == INPUT_GRAMMAR_KEYWORD else f"`{violation.keyword}`"
    return f"the value at {quote_text('$' + violation.path)} violates {constraint}"


class _Violation(NamedTuple):
    keyword: str
    path: str = ""  # From the validated value to the invalid one, such as ".items[2]".


class _Validator:
    """Validates one value. Each `_check` method yields a violation or None for each check that it makes."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._deadline = time.thread_time() + MAX_VALIDATION_SECONDS
        self._assertions_by_id: dict[int, AssertionValidator] = {}  # Of a subschema or a pattern.
        self._results_by_ids: dict[tuple[int, int], _Violation | None] = {}  # By the ids of a `$ref` target and value.

    def find_violation(self, schema: Schema | bool, value: object, keyword: str = "$ref") -> _Violation | None:
        """Return the first violation of `schema`, which is a subschema of `keyword`, by `value`."""
        self._check_deadline()
        if isinstance(schema, bool):
            return None if schema else _Violation(keyword)
        if value is None and schema.get("nullable"):
            return None
        return next(filter(None, self._check_keywords(schema, value)), None)

    def _check_keywords(self, schema: Schema, value: object) -> Iterator[_Violation | None]:
        yield self._find_assertion_violation(schema, value)
        if isinstance(value, dict):
            yield from self._check_object(schema, value)
        elif isinstance(value, list):
            yield from self._check_array(schema, value)
        elif isinstance(value, str) and INPUT_GRAMMAR_KEYWORD in schema:
            is_match = matches_input_grammar(schema[INPUT_GRAMMAR_KEYWORD], value, self._deadline)
            yield None if is_match else _Violation(INPUT_GRAMMAR_KEYWORD)
        if (target := resolve_ref(schema, self._root)) is not None:
            key = (id(target), id(value))
            if key not in self._results_by_ids:
                self._results_by_ids[key] = None  # A reference cycle adds no constraint.
                self._results_by_ids[key] = self.find_violation(target, value)
            yield self._results_by_ids[key]
        for branch in schema.get("allOf", ()):
            yield self.find_violation(branch, value, "allOf")
        if "anyOf" in schema and not any(self._is_valid(branch, value) for branch in schema["anyOf"]):
            yield _Violation("anyOf")
        if "oneOf" in schema and sum(self._is_valid(branch, value) for branch in schema["oneOf"]) != 1:
            yield _Violation("oneOf")
        if "not" in schema and self._is_valid(schema["not"], value):
            yield _Violation("not")
        if "if" in schema:
            keyword = "then" if self._is_valid(schema["if"], value) else "else"
            yield self.find_violation(schema.get(keyword, True), value, keyword)

    def _check_object(self, schema: Schema, value: dict[str, object]) -> Iterator[_Violation | None]:
        properties = schema.get("properties", {})
        for name, member in value.items():
            subschemas = [("properties", properties[name])] if name in properties else []
            for pattern, subschema in schema.get("patternProperties", {}).items():
                if self._matches_pattern(pattern, name):
                    subschemas.append(("patternProperties", subschema))
            for keyword, subschema in subschemas or [
                ("additionalProperties", schema.get("additionalProperties", True))
            ]:
                if violation := self.find_violation(subschema, member, keyword):
                    yield violation._replace(path=f".{name}{violation.path}")
            if "propertyNames" in schema and not self._is_valid(schema["propertyNames"], name):
                yield _Violation("propertyNames", f".{name}")
            if name in schema.get("dependentSchemas", ()):
                yield self.find_violation(schema["dependentSchemas"][name], value, "dependentSchemas")

    def _check_array(self, schema: Schema, value: list[object]) -> Iterator[_Violation | None]:
        prefix_schemas = schema.get("prefixItems", ())
        for index, item in enumerate(value):
            if index < len(prefix_schemas):
                violation = self.find_violation(prefix_schemas[index], item, "prefixItems")
            else:
                violation = self.find_violation(schema.get("items", True), item, "items")
            if violation:
                yield violation._replace(path=f"[{index}]{violation.path}")
        if "contains" in schema:
            match_count = sum(self._is_valid(schema["contains"], item) for item in value)
            if match_count < schema.get("minContains", 1):
                yield _Violation("minContains" if "minContains" in schema else "contains")
            if match_count > schema.get("maxContains", match_count):
                yield _Violation("maxContains")

    def _find_assertion_violation(self, schema: Schema, value: object) -> _Violation | None:
        if id(schema) not in self._assertions_by_id:
            assertions = {keyword: schema[keyword] for keyword in schema if keyword in ASSERTION_KEYWORDS}
            self._assertions_by_id[id(schema)] = compile_assertions(_remove_duplicate_names(assertions))
        validator = self._assertions_by_id[id(schema)]
        if validator.is_valid(value):
            return None
        return _Violation(str(next(validator.iter_errors(value)).schema_path[0]))

    def _matches_pattern(self, pattern: str, text: str) -> bool:
        self._check_deadline()
        if id(pattern) not in self._assertions_by_id:
            self._assertions_by_id[id(pattern)] = compile_assertions({"pattern": pattern})
        return self._assertions_by_id[id(pattern)].is_valid(text)

    def _is_valid(self, schema: Schema | bool, value: object) -> bool:
        return self.find_violation(schema, value) is None

    def _check_deadline(self) -> None:
        if time.thread_time() > self._deadline:
            raise TimeoutError


def _remove_duplicate_names(assertions: Schema) -> Schema:
    """Deduplicate the lists of names in `assertions`, because jsonschema_rs rejects duplicates."""
    for keyword in ("type", "required"):
        if isinstance(assertions.get(keyword), list):
            assertions[keyword] = list(dict.fromkeys(assertions[keyword]))
    if dependencies := assertions.get("dependentRequired"):
        assertions["dependentRequired"] = {name: list(dict.fromkeys(names)) for name, names in dependencies.items()}
    return assertions
