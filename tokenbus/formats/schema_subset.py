"""Reduces a client's schema to the well-formed subset of JSON Schema that every engine accepts.

The subset omits what vLLM's `has_xgrammar_unsupported_json_features` detects and what llguidance does not implement.
For a strict schema, schema_validator.py checks the omitted keywords on the finished output.
"""

import re
from typing import Any

from tokenbus.formats.json_schema import Schema, list_branches
from tokenbus.formats.schema_budget import SchemaBudget
from tokenbus.formats.schema_keywords import (
    BOUND_KEYWORDS,
    COUNT_RANGES,
    KEYWORDS,
    SUBSCHEMA_KEYWORDS,
    SUBSCHEMA_LIST_KEYWORDS,
    SUBSCHEMA_MAP_KEYWORDS,
    check_keyword_value,
    is_supported_pattern,
    require_ref_target,
)

_OMITTED_KEYWORDS = (
    *("multipleOf", "uniqueItems", "contains", "minContains", "maxContains"),
    *("propertyNames", "dependentRequired", "dependentSchemas", "not", "if", "then", "else"),
)
_ENGINE_KEYWORDS = KEYWORDS.keys() - _OMITTED_KEYWORDS
# Value types from earlier drafts of JSON Schema. They are omitted instead of rejected.
_LEGACY_VALUE_TYPES = {"required": bool, "exclusiveMinimum": bool, "exclusiveMaximum": bool, "items": list}
_ENGINE_FORMATS = frozenset(("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"))
_URI_PATTERN = "^[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*$"
# Flags, named groups, word boundaries, Unicode classes and NUL, which xgrammar's regex converter rejects.
_UNSUPPORTED_REGEX_SYNTAX = re.compile(r"\(\?[^:]|\\[bBpP]|\x00")
_MAX_COUNT = 100_000  # An engine may unroll a counted repetition.
_MAX_BOUND = 2**53


def reduce_schema(schema: object, root: Schema, budget: SchemaBudget) -> Schema:
    """Return a self-contained copy of `schema`, a subschema of `root`, with only the definitions that it uses."""
    reducer = SchemaReducer(budget)
    return reducer.attach_definitions(reducer.reduce_schema(schema, root))


class SchemaReducer:
    """Reduces schemas that will be embedded in one document, and collects the targets of their references."""

    def __init__(self, budget: SchemaBudget) -> None:
        self._budget = budget
        self._names_by_target_id: dict[int, str] = {}
        self._targets: list[tuple[Schema, Schema]] = []  # (target, root), in the order of their names.

    def reduce_schema(self, schema: object, root: Schema) -> Schema:
        """Return the reduced `schema`. Its references are valid in the result of `attach_definitions`."""
        if not isinstance(schema, dict):
            return {}
        keywords = self._merge_all_of(schema, root) if _has_multiple_all_of(schema) else self._filter_keywords(schema)
        self._reduce_string_keywords(keywords)
        self._reduce_object_keywords(keywords)
        _reduce_limits(keywords)
        for keyword, value in keywords.items():
            if keyword in SUBSCHEMA_KEYWORDS:
                keywords[keyword] = self._reduce_subschema(value, root)
            elif keyword in SUBSCHEMA_LIST_KEYWORDS:
                keywords[keyword] = [self._reduce_subschema(subschema, root) for subschema in value]
            elif keyword in SUBSCHEMA_MAP_KEYWORDS:
                keywords[keyword] = {key: self._reduce_subschema(subschema, root) for key, subschema in value.items()}
        if "$ref" in keywords:
            target = require_ref_target(keywords, root)
            del keywords["$ref"]
            if isinstance(target, dict):
                keywords |= self._make_reference(target, root)
        return keywords

    def attach_definitions(self, document: Schema) -> Schema:
        """Return `document` with the `$defs` that the reduced schemas refer to."""
        definitions = {}
        for target, root in self._targets:  # The list grows during the loop.
            definitions[self._names_by_target_id[id(target)]] = self.reduce_schema(target, root)
        return document | {"$defs": definitions} if definitions else document

    def _reduce_subschema(self, schema: Schema | bool, root: Schema) -> Schema | bool:
        if isinstance(schema, bool):
            return schema
        # Merging follows references, so merging in place would not terminate for a recursive schema.
        return self._make_reference(schema, root) if _has_multiple_all_of(schema) else self.reduce_schema(schema, root)

    def _make_reference(self, target: Schema, root: Schema) -> Schema:
        if id(target) not in self._names_by_target_id:
            self._names_by_target_id[id(target)] = f"d{len(self._targets)}"
            self._targets.append((target, root))
        return {"$ref": f"#/$defs/{self._names_by_target_id[id(target)]}"}

    def _filter_keywords(self, schema: Schema) -> Schema:
        """Return the keywords of `schema` that engines support. Raise SchemaError if one has an invalid value."""
        self._budget.charge_schema(schema)
        keywords = {}
        for keyword, value in schema.items():
            is_unset = value is None and keyword != "const"
            if keyword in _ENGINE_KEYWORDS and not is_unset and type(value) is not _LEGACY_VALUE_TYPES.get(keyword):
                check_keyword_value(keyword, value)
                keywords[keyword] = value
        return keywords

    def _merge_all_of(self, schema: Schema, root: Schema) -> Schema:
        """Return the keywords of `schema` and its `allOf` branches. For a duplicate, the first branch wins."""
        merged_keywords: Schema = {}
        for branch in list_branches(schema, root, keywords=("allOf",)):
            for keyword, value in self._filter_keywords(branch).items():
                if keyword == "properties":
                    properties = merged_keywords.setdefault(keyword, {})
                    properties |= {name: subschema for name, subschema in value.items() if name not in properties}
                elif keyword == "required":
                    merged_keywords.setdefault(keyword, []).extend(value)
                elif keyword not in ("allOf", "$ref"):
                    merged_keywords.setdefault(keyword, value)
        return merged_keywords

    def _reduce_string_keywords(self, keywords: Schema) -> None:
        if "pattern" in keywords and not self._is_engine_pattern(keywords["pattern"]):
            del keywords["pattern"]
        if "format" in keywords and keywords["format"] not in _ENGINE_FORMATS and keywords.pop("format") == "uri":
            keywords.setdefault("pattern", _URI_PATTERN)
        if "pattern" in keywords or "format" in keywords:
            keywords.pop("minLength", None)
            keywords.pop("maxLength", None)

    def _reduce_object_keywords(self, keywords: Schema) -> None:
        patterns = keywords.get("patternProperties")
        if patterns is not None and (
            len(patterns) != 1 or "properties" in keywords or not all(map(self._is_engine_pattern, patterns))
        ):
            del keywords["patternProperties"]
            if patterns:
                keywords["additionalProperties"] = True
        if "required" in keywords:
            keywords["required"] = list(dict.fromkeys(keywords["required"]))
            additional_schema = keywords.get("additionalProperties", True)
            if "properties" in keywords and additional_schema is True:
                # xgrammar ignores a required name that is not in `properties`.
                properties = keywords["properties"]
                keywords["properties"] = properties | {key: {} for key in keywords["required"] if key not in properties}

    def _is_engine_pattern(self, pattern: str) -> bool:
        return not _UNSUPPORTED_REGEX_SYNTAX.search(pattern) and is_supported_pattern(pattern, self._budget)


def _has_multiple_all_of(schema: Schema) -> bool:
    branches = schema.get("allOf")
    return isinstance(branches, list) and len(branches) > 1


def _reduce_limits(keywords: dict[str, Any]) -> None:
    """Remove the bounds and counts in `keywords` that are too large or contradictory."""
    for keyword in BOUND_KEYWORDS:
        if abs(keywords.get(keyword, 0)) > _MAX_BOUND:
            del keywords[keyword]
    for min_keyword, max_keyword in COUNT_RANGES:
        min_count = 0
        for keyword in (min_keyword, max_keyword):
            if keyword not in keywords:
                continue
            count = int(keywords.pop(keyword))
            if min_count <= count <= _MAX_COUNT:
                keywords[keyword] = count
                min_count = count
