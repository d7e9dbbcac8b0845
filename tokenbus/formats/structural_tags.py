"""Builds the subset of xgrammar's structural tag nodes that tokenbus uses. The embedded engine supports the same."""

import itertools
from typing import Any

from tokenbus.formats.markers import Markers

type Node = dict[str, Any]

# Without a limit, a constrained model can fill its entire output with whitespace.
_MAX_JSON_WHITESPACE = 40
_UNBOUNDED_COUNT = -1


def _get_elements(node: Node) -> list[Node]:
    """Return the elements of `node` if it is a sequence, and else `[node]`."""
    return node["elements"] if node["type"] == "sequence" else [node]


def make_sequence(*nodes: Node) -> Node:
    """Match `nodes` in order. Without arguments, match the empty string."""
    elements = [element for node in nodes for element in _get_elements(node)]
    return elements[0] if len(elements) == 1 else {"type": "sequence", "elements": elements}


def make_choice(*nodes: Node) -> Node:
    """Match one of `nodes`."""
    return nodes[0] if len(nodes) == 1 else {"type": "or", "elements": list(nodes)}


def make_optional(*nodes: Node) -> Node:
    """Match the sequence of `nodes` zero times or once."""
    return {"type": "optional", "content": make_sequence(*nodes)}


def make_repetition(*nodes: Node) -> Node:
    """Match the sequence of `nodes` any number of times."""
    return {"type": "star", "content": make_sequence(*nodes)}


def make_counted_repetition(node: Node, min_count: int, max_count: int | None) -> Node:
    """Match `node` from `min_count` to `max_count` times. None means no upper limit."""
    if max_count is None:
        max_count = _UNBOUNDED_COUNT
    return {"type": "repeat", "content": node, "min": min_count, "max": max_count}


def make_regex(pattern: str) -> Node:
    return {"type": "regex", "pattern": pattern}


def make_json_schema(schema: object) -> Node:
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": _MAX_JSON_WHITESPACE}


def make_any_text(*excludes: str, max_length: int | None = None) -> Node:
    """Match up to `max_length` characters that contain none of `excludes`."""
    node: Node = {"type": "any_text", "excludes": [text for text in excludes if text]}
    if max_length is not None:
        node["max_chars"] = max_length
    return node


def make_const_string(value: str) -> Node:
    """Match `value` as text, even if it contains the text of a marker token."""
    return {"type": "const_string", "value": value} if value else make_sequence()


def make_literal(markers: Markers, value: str) -> Node:
    """Match `value`, with each marker token in it matched by id, because the parser recognizes only that token."""
    nodes: list[Node] = []
    for is_sentinel, characters in itertools.groupby(
        markers.encode_sentinels(value), markers.token_ids_by_sentinel.__contains__
    ):
        if is_sentinel:
            nodes += [{"type": "token", "token": markers.token_ids_by_sentinel[sentinel]} for sentinel in characters]
        else:
            nodes.append(make_const_string("".join(characters)))
    return make_sequence(*nodes)


def make_text_until(markers: Markers, terminator: str, *excludes: str, max_length: int | None = None) -> Node:
    """Match up to `max_length` characters that contain none of `excludes`, followed by `terminator`."""
    terminator_node = make_literal(markers, terminator)
    first_node, *remaining_nodes = _get_elements(terminator_node)
    if first_node["type"] == "token":
        content = make_any_text(markers.get_token_text(first_node["token"]), *excludes, max_length=max_length)
        return make_sequence({"type": "tag", "begin": "", "content": content, "end": first_node}, *remaining_nodes)
    if remaining_nodes:
        # The terminator starts with ordinary text, such as "</", so the marker tokens inside it delimit the text.
        tokens = [markers.get_token_text(node["token"]) for node in remaining_nodes if node["type"] == "token"]
        return make_sequence(make_any_text(*tokens, *excludes, max_length=max_length), terminator_node)
    content = make_any_text(terminator.strip(), *excludes, max_length=max_length)
    return {"type": "tag", "begin": "", "content": content, "end": terminator}


OPTIONAL_WHITESPACE = make_optional(make_regex("[ \\n]{1,4}"))
