"""Inspects a JSON Schema, which may be malformed. `root` is always the schema that `$ref` pointers resolve against."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

type Schema = dict[str, Any]

COMBINATOR_KEYWORDS = ("anyOf", "oneOf", "allOf")
JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_TYPES_IMPLIED_BY_KEYWORD = {"properties": "object", "items": "array"}
_MAX_INDEX_DIGITS = 9


def merge_properties(branches: Iterable[Schema]) -> dict[str, object]:
    """Return the properties of all `branches`. For a duplicate name, the first branch wins."""
    merged_properties: dict[str, object] = {}
    for branch in branches:
        if isinstance(properties := branch.get("properties"), dict):
            for name, schema in properties.items():
                merged_properties.setdefault(name, schema)
    return merged_properties


def get_enum_values(schema: Schema) -> list[object]:
    """Return the values in the `const` or `enum` keyword of `schema`, or an empty list if it has neither."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def get_type_name(value: object) -> str:
    """Return the JSON type of the decoded JSON `value`."""
    return _TYPE_NAMES.get(type(value), "null")


class TypeResolver:
    """Finds the types that subschemas of `root` allow. All lookups together take time linear in the size of `root`."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        # Each entry holds its schema, so that the id is not reused.
        self._entries_by_id: dict[int, tuple[Schema, set[str]]] = {}

    def get_types(self, schema: object) -> set[str]:
        """Return the JSON types that `schema` allows, with "integer" as "number". An empty set means any type."""
        if not isinstance(schema, dict):
            return set()
        if id(schema) not in self._entries_by_id:
            self._resolve_types(schema)
        return self._entries_by_id[id(schema)][1]

    def _resolve_types(self, schema: Schema) -> None:
        """Add an entry for `schema` and for each of its branches that has none."""
        entries = self._entries_by_id
        parent_ids_by_id: dict[int, list[int]] = {}
        unvisited_branches = [schema]
        while unvisited_branches:
            branch = unvisited_branches.pop()
            if id(branch) not in entries:
                entries[id(branch)] = (branch, _get_own_types(branch))
                for child in list_direct_branches(branch, self._root):
                    parent_ids_by_id.setdefault(id(child), []).append(id(branch))
                    unvisited_branches.append(child)
        # References can form cycles, so types propagate to a fixed point. A set grows at most once per JSON type.
        changed_ids = list(parent_ids_by_id)
        while changed_ids:
            child_id = changed_ids.pop()
            child_types = entries[child_id][1]
            for parent_id in parent_ids_by_id.get(child_id, ()):
                parent_types = entries[parent_id][1]
                if not child_types <= parent_types:
                    parent_types |= child_types
                    changed_ids.append(parent_id)


def _get_own_types(schema: Schema) -> set[str]:
    """Return the types that the keywords of `schema` name or imply, without those of its branches."""
    type_keyword = schema.get("type", [])
    declared_types = type_keyword if isinstance(type_keyword, list) else [type_keyword]
    types = {"number" if name == "integer" else name for name in declared_types if name in JSON_TYPES}
    types.update(map(get_type_name, get_enum_values(schema)))
    if schema.get("nullable") is True:
        types.add("null")
    if not type_keyword:
        types.update(type_name for keyword, type_name in _TYPES_IMPLIED_BY_KEYWORD.items() if keyword in schema)
    return types


def list_branches(schema: object, root: Schema, keywords: Iterable[str] = COMBINATOR_KEYWORDS) -> list[Schema]:
    """Return `schema` and every schema reachable through `$ref` or `keywords`, depth first, without duplicates."""
    branches_by_id: dict[int, Schema] = {}
    stack = [schema]
    while stack:
        branch = stack.pop()
        if isinstance(branch, dict) and id(branch) not in branches_by_id:
            branches_by_id[id(branch)] = branch
            stack += reversed(list_direct_branches(branch, root, keywords))
    return list(branches_by_id.values())


def list_direct_branches(schema: Schema, root: Schema, keywords: Iterable[str] = COMBINATOR_KEYWORDS) -> list[Schema]:
    """Return the subschemas in the combinators `keywords` of `schema`, and the target of its `$ref`."""
    branches = []
    for keyword in keywords:
        if isinstance(subschemas := schema.get(keyword), list):
            branches += subschemas
    branches.append(resolve_ref(schema, root))
    return [branch for branch in branches if isinstance(branch, dict)]


def resolve_ref(schema: Schema, root: Schema) -> Schema | bool | None:
    """Return the target of the `$ref` in `schema`, or None unless it is a JSON Pointer to a schema in `root`."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: object = root
    for segment in unquote(reference).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(segment.replace("~1", "/").replace("~0", "~"))  # JSON Pointer escapes (RFC 6901).
        elif isinstance(target, list) and segment.isdecimal() and len(segment) <= _MAX_INDEX_DIGITS:
            target = target[int(segment)] if int(segment) < len(target) else None
        else:
            return None
    return target if isinstance(target, dict | bool) else None
