"""Builds the grammar of a tool's arguments from its JSON Schema, in each argument style."""

import json
from collections.abc import Callable

from tokenbus.formats.families import ModelFamily, TaggedArguments, UnquotedKeyArguments
from tokenbus.formats.json_schema import (
    COMBINATOR_KEYWORDS,
    Schema,
    TypeResolver,
    get_enum_values,
    list_branches,
    merge_properties,
    resolve_ref,
)
from tokenbus.formats.markers import Markers
from tokenbus.formats.schema_budget import SchemaBudget, SchemaError
from tokenbus.formats.schema_keywords import BOUND_KEYWORDS
from tokenbus.formats.schema_subset import reduce_schema
from tokenbus.formats.structural_tags import (
    Node,
    make_choice,
    make_const_string,
    make_counted_repetition,
    make_json_schema,
    make_literal,
    make_optional,
    make_regex,
    make_repetition,
    make_sequence,
    make_text_until,
)

ANY_OBJECT: Schema = {"type": "object", "additionalProperties": True}

_ANY_KEY = make_regex("[A-Za-z0-9_.$@-]{1,100}")
# Structural tags cannot recurse, so the grammar of `UnquotedKeyArguments` is expanded inline, within these limits.
_MAX_UNTYPED_DEPTH = 2  # Levels of nesting in a value whose schema has no type.
_MAX_REF_DEPTH = 4  # Nested `$ref`s. Deeper values are treated as untyped.
_MAX_VALUE_DEPTH = 50  # Nested values, combinators and `$ref`s. Engines limit the nesting of a structural tag.
_ELEMENTS_PER_VALUE = 3  # The budget's charge for the nodes of one expanded value.


def build_arguments_grammar(family: ModelFamily, markers: Markers, parameters: Schema, budget: SchemaBudget) -> Node:
    """Return the grammar of arguments that satisfy the schema `parameters`, in the argument style of `family`."""
    style = family.arguments
    root = {"type": "object"} | reduce_schema(parameters, root=parameters, budget=budget)
    if isinstance(style, TaggedArguments):
        return _build_tagged_arguments(style, markers, _ReducedSchema(root, budget))
    if isinstance(style, UnquotedKeyArguments):
        builder = _UnquotedKeyGrammarBuilder(style.quote, markers, _ReducedSchema(root, budget))
        return builder.build_value(root, remaining_untyped_depth=_MAX_UNTYPED_DEPTH, ref_depth=0, depth=0)
    return make_json_schema(root)


class _ReducedSchema:
    """A result of `reduce_schema`, whose keywords are well-formed. Every traversal is charged to `budget`."""

    def __init__(self, root: Schema, budget: SchemaBudget) -> None:
        self.root = root
        self.budget = budget
        self.get_types = TypeResolver(root).get_types

    def list_branches(self, schema: object) -> list[Schema]:
        branches = list_branches(schema, self.root)
        for branch in branches:
            self.budget.charge_schema(branch)
        return branches

    def get_members(self, schema: Schema) -> tuple[dict[str, object], set[str]]:
        """Return the properties of all branches of `schema`, and the names that any branch requires."""
        branches = self.list_branches(schema)
        return merge_properties(branches), {key for branch in branches for key in branch.get("required", ())}


def _build_tagged_arguments(style: TaggedArguments, markers: Markers, reduced_schema: _ReducedSchema) -> Node:
    root = reduced_schema.root
    key_close = "".join(style.key_close)
    terminator = style.padding + style.value_close
    key_open_node = make_literal(markers, style.key_open)
    string_open_node = make_literal(markers, key_close + style.padding)
    json_open_node = make_literal(markers, (style.json_key_close or key_close) + style.padding)
    terminator_node = make_literal(markers, terminator)

    def build_argument(key_node: Node, schema: object) -> Node:
        reduced_schema.budget.charge_elements(_ELEMENTS_PER_VALUE)
        types = reduced_schema.get_types(schema)
        alternatives = []
        if "string" in types or not types:
            string_value = _build_raw_string(markers, reduced_schema.list_branches(schema), terminator)
            alternatives.append(make_sequence(string_open_node, string_value))
        if types - {"string"} or (style.json_key_close and not types):
            value_schema = {"type": "null"}
            if types != {"string", "null"}:
                value_schema = reduce_schema(schema, root, reduced_schema.budget)
            alternatives.append(make_sequence(json_open_node, make_json_schema(value_schema), terminator_node))
        suffix_node = make_const_string(style.argument_suffix)
        return make_sequence(key_open_node, key_node, make_choice(*alternatives), suffix_node)

    properties, required_keys = reduced_schema.get_members(root)
    nodes = []
    for key, schema in properties.items():
        argument = build_argument(make_const_string(key), schema)
        nodes.append(argument if key in required_keys else make_optional(argument))
    if (additional_schema := root.get("additionalProperties", False)) is not False:
        nodes.append(make_repetition(build_argument(_ANY_KEY, additional_schema)))
    return make_sequence(*nodes)


def _build_raw_string(markers: Markers, branches: list[Schema], terminator: str) -> Node:
    """Return the grammar of an unquoted, unescaped string that satisfies `branches`, followed by `terminator`."""
    enum_values = [value for branch in branches for value in get_enum_values(branch) if isinstance(value, str)]
    if enum_values:
        return make_sequence(_build_string_enum(enum_values), make_literal(markers, terminator))
    # For a duplicate keyword, the first branch wins.
    keywords = {keyword: value for branch in reversed(branches) for keyword, value in branch.items()}
    if unanchored_pattern := _remove_anchors(keywords.get("pattern", "")):
        return make_sequence(make_regex(unanchored_pattern), make_literal(markers, terminator))
    min_length = keywords.get("minLength", 0)
    max_remaining_length = max(keywords["maxLength"] - min_length, 0) if "maxLength" in keywords else None
    required_prefix = make_regex(f"[\\s\\S]{{{min_length}}}") if min_length else make_sequence()
    return make_sequence(required_prefix, make_text_until(markers, terminator, max_length=max_remaining_length))


def _remove_anchors(pattern: str) -> str:
    pattern = pattern.removeprefix("^")
    return pattern if pattern.endswith("\\$") else pattern.removesuffix("$")


def _build_string_enum(values: list[str]) -> Node:
    """Return the grammar of one of `values`, which may include the empty string."""
    alternatives = [make_const_string(value) for value in values if value]
    if not alternatives:
        return make_sequence()
    choice = make_choice(*alternatives)
    return make_optional(choice) if "" in values else choice


class _UnquotedKeyGrammarBuilder:
    """Expands `reduced_schema` into the grammar of `UnquotedKeyArguments`."""

    def __init__(self, quote: str, markers: Markers, reduced_schema: _ReducedSchema) -> None:
        self._quote = quote
        self._markers = markers
        self._reduced_schema = reduced_schema
        self._root = reduced_schema.root

    def build_value(self, schema: object, *, remaining_untyped_depth: int, ref_depth: int, depth: int) -> Node:
        """Return the grammar of a value that satisfies `schema`.

        `remaining_untyped_depth` limits the nesting of untyped values, `ref_depth` counts the enclosing `$ref`s, and
        `depth` all enclosing calls. The expansion can be exponential, because an array contains its item grammar
        twice. Nodes are never reused, so that the budget measures the size of the serialized grammar.
        """
        if depth > _MAX_VALUE_DEPTH:
            raise SchemaError(f"its values are nested more than {_MAX_VALUE_DEPTH} levels deep")
        if not isinstance(schema, dict) or ref_depth > _MAX_REF_DEPTH:
            schema = {}
        self._reduced_schema.budget.charge_elements(_ELEMENTS_PER_VALUE)
        self._reduced_schema.budget.charge_schema(schema)

        def build_child(child_schema: object, ref_depth: int = ref_depth) -> Node:
            return self.build_value(
                child_schema, remaining_untyped_depth=remaining_untyped_depth, ref_depth=ref_depth, depth=depth + 1
            )

        if target := resolve_ref(schema, self._root):
            return build_child(target, ref_depth + 1)
        for keyword in COMBINATOR_KEYWORDS:
            if keyword in schema and "properties" not in schema:
                return make_choice(*map(build_child, schema[keyword]))
        types = self._reduced_schema.get_types(schema)
        if not types:
            types = {"string", "number", "boolean", "null"}
            if remaining_untyped_depth:
                types |= {"object", "array"}
            schema = {"additionalProperties": True}
            remaining_untyped_depth -= 1
        return make_choice(*(self._build_typed_value(type_name, schema, build_child) for type_name in sorted(types)))

    def _build_typed_value(self, type_name: str, schema: Schema, build_child: Callable[[object], Node]) -> Node:
        if type_name == "string":
            content = _build_raw_string(self._markers, self._reduced_schema.list_branches(schema), self._quote)
            return make_sequence(make_literal(self._markers, self._quote), content)
        if type_name == "array":
            items = self._build_items(schema, build_child)
            return make_sequence(make_const_string("["), items, make_const_string("]"))
        if type_name == "object":
            members = self._build_members(schema, build_child)
            return make_sequence(make_const_string("{"), members, make_const_string("}"))
        if enum_values := [value for value in get_enum_values(schema) if not isinstance(value, str | list | dict)]:
            return make_choice(*(make_const_string(json.dumps(value)) for value in enum_values))
        # `get_types` reports "integer" as "number".
        declared_types = str(schema.get("type"))
        if type_name == "number" and "integer" in declared_types and "number" not in declared_types:
            type_name = "integer"
        limits = {keyword: schema[keyword] for keyword in BOUND_KEYWORDS if keyword in schema}
        return make_json_schema({"type": type_name, **limits})

    def _build_items(self, schema: Schema, build_child: Callable[[object], Node]) -> Node:
        """Return the grammar of an array's comma-separated items."""
        min_items = schema.get("minItems", 0)
        max_items = schema.get("maxItems")
        first_item = build_child(schema.get("items"))
        remaining_items = make_counted_repetition(
            make_sequence(make_const_string(","), build_child(schema.get("items"))),
            min_count=max(min_items - 1, 0),
            max_count=None if max_items is None else max_items - 1,
        )
        if max_items == 0:
            return make_sequence()
        items = make_sequence(first_item, remaining_items)
        return items if min_items else make_optional(items)

    def _build_members(self, schema: Schema, build_child: Callable[[object], Node]) -> Node:
        """Return the grammar of an object's comma-separated members, sorted by key as the chat templates sort them."""
        properties, required_keys = self._reduced_schema.get_members(schema)
        comma = make_const_string(",")
        if not properties:
            # By default a nested object accepts any members, and the root none.
            additional_schema = schema.get("additionalProperties", schema is not self._root)
            if additional_schema is False:
                return make_sequence()
            any_key = make_sequence(_ANY_KEY, make_const_string(":"))
            first_member = make_sequence(any_key, build_child(additional_schema))
            return make_optional(first_member, make_repetition(comma, any_key, build_child(additional_schema)))
        keys = sorted(properties, key=str.lower)

        def build_member(key: str) -> Node:
            return make_sequence(make_const_string(f"{key}:"), build_child(properties[key]))

        def build_following_members(member_keys: list[str]) -> list[Node]:
            members = {key: make_sequence(comma, build_member(key)) for key in member_keys}
            return [member if key in required_keys else make_optional(member) for key, member in members.items()]

        def build_nonempty_subset(member_keys: list[str]) -> Node:
            """Match one or more optional members. Halving makes the size O(n log n) instead of quadratic."""
            if len(member_keys) == 1:
                return build_member(member_keys[0])
            first_half = member_keys[: len(member_keys) // 2]
            second_half = member_keys[len(first_half) :]
            from_first_half = make_sequence(build_nonempty_subset(first_half), *build_following_members(second_half))
            return make_choice(from_first_half, build_nonempty_subset(second_half))

        first_required_index = next((index for index, key in enumerate(keys) if key in required_keys), None)
        if first_required_index is None:
            return make_optional(build_nonempty_subset(keys))
        leading_members = [make_optional(build_member(key), comma) for key in keys[:first_required_index]]
        following_members = build_following_members(keys[first_required_index + 1 :])
        return make_sequence(*leading_members, build_member(keys[first_required_index]), *following_members)
