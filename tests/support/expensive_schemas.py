"""Schemas that take a naive algorithm quadratic or exponential time. Each has a size linear in `count`."""

from tokenbus.formats.json_schema import Schema


def make_ref(name: object) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def make_object_schema(property_schema: Schema, count: int, definitions: Schema) -> Schema:
    properties = {f"p{index}": property_schema for index in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties), "$defs": definitions}


def make_ref_fan_out(count: int) -> Schema:
    return make_object_schema(make_ref("shared"), count, {"shared": {"type": "integer"}})


def make_shared_any_of(count: int) -> Schema:
    branches = [{"const": index} for index in range(count)]
    return make_object_schema(make_ref("shared"), count, {"shared": {"anyOf": branches}})


def make_shared_enum(count: int) -> Schema:
    return make_object_schema(make_ref("shared"), count, {"shared": {"enum": list(map(str, range(count)))}})


def make_shared_const(count: int) -> Schema:
    return make_object_schema(make_ref("shared"), count, {"shared": {"const": "text " * 10 * count}})


def make_ref_chain(count: int) -> Schema:
    definitions = {str(index): make_ref(index + 1) for index in range(count)}
    return make_object_schema(make_ref(0), count, definitions | {str(count): {"type": "string"}})


def make_doubling_refs(count: int, keyword: str = "anyOf") -> Schema:
    definitions = {str(index): {keyword: [make_ref(index + 1)] * 2} for index in range(count)}
    return make_object_schema(make_ref(0), 1, definitions | {str(count): {"type": "string"}})


def make_all_of_chain(count: int) -> Schema:
    schema = make_doubling_refs(count, "allOf")
    return schema | {"properties": {f"p{index}": make_ref(index) for index in range(count)}}


def make_wide_recursion(count: int) -> Schema:
    return make_object_schema({"type": "array", "items": {"$ref": "#"}}, count, {})


def make_optional_properties(count: int) -> Schema:
    return make_object_schema({"type": "string"}, count, {}) | {"required": []}


def make_property_branches(count: int) -> Schema:
    return {"anyOf": [{"properties": {f"p{index}": {}}, "required": [f"p{index}"]} for index in range(count)]}


def make_large_patterns(count: int) -> Schema:
    return {"properties": {f"p{index}": {"pattern": f"(a{{1000}}){{{1000 + index}}}"} for index in range(count)}}


EXPENSIVE_SCHEMA_FACTORIES = (
    make_ref_fan_out,
    make_shared_any_of,
    make_shared_enum,
    make_shared_const,
    make_ref_chain,
    make_doubling_refs,
    make_all_of_chain,
    make_wide_recursion,
    make_optional_properties,
    make_property_branches,
    make_large_patterns,
)
