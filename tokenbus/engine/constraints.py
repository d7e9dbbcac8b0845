"""Compiles JSON schemas and xgrammar structural tags to llguidance matchers, by way of Lark."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from tokenbus.engine.validation import InvalidRequestError
from tokenbus.protos import vllm_pb2 as pb

type Node = dict[str, Any]

# With flexible whitespace, a small model can emit whitespace until it reaches max_tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}


class GrammarCompiler:
    def __init__(self, model_directory: Path, vocab_size: int, eos_ids: list[int]) -> None:
        self._model_directory = model_directory
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids

    def create_matcher(self, params: pb.SamplingParams) -> LLMatcher | None:
        constraint_type = params.WhichOneof("constraint")
        if constraint_type is None:
            return None
        try:
            constraint = json.loads(getattr(params, constraint_type))
            lark = convert_to_lark(
                constraint["format"]
                if constraint_type == "structural_tag"
                else {"type": constraint_type, constraint_type: constraint}
            )
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InvalidRequestError(f"The {constraint_type} cannot be read: {error!r}") from None
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)
        if matcher.is_error():
            raise InvalidRequestError(
                f"The {constraint_type} cannot be enforced: {matcher.get_error().splitlines()[0]}"
            )
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        source = (self._model_directory / "tokenizer.json").read_text(encoding="utf-8")
        return LLTokenizer(source, n_vocab=self._vocab_size, eos_token=self._eos_ids)


def convert_to_lark(root: Node) -> str:
    """Convert the structural tag format `root` to a Lark grammar. Rules are named rN, and terminals TN."""
    rules: list[str] = []

    def add_rule(body: str, lazy: bool = False) -> str:
        rules.append(f"r{len(rules)}{'[lazy]' if lazy else ''}: {body}")
        return f"r{len(rules) - 1}"

    def add_text_terminal(node: Node) -> str:
        excluded = "".join(f" & ~/(?s:.*){_escape_regex(text)}(?s:.*)/" for text in node.get("excludes", ()))
        rules.append(f"T{len(rules)}: /(?s:.){{0,{node.get('max_chars', '')}}}/{excluded}")
        return f"T{len(rules) - 1}"

    def convert_sequence(nodes: list[Node]) -> list[str]:
        symbols: list[str] = []
        for previous, node in zip([{}, *nodes], nodes, strict=False):
            symbol = convert_node(node)
            if previous.get("type") == "any_text" and node["type"] == "const_string":
                # The lexer does not backtrack, so free text and what follows it must be one lexeme.
                rules.append(f"T{len(rules)}: {symbols.pop()} {symbol}")
                symbol = f"T{len(rules) - 1}"
            symbols.append(symbol)
        return symbols

    def convert_node(node: Node) -> str:
        match node["type"]:
            case "const_string":
                return json.dumps(node["value"], ensure_ascii=False)
            case "token":
                return f"<[{int(node['token'])}]>"
            case "regex":
                return (
                    "/" + re.sub(r"\\.|/", lambda match: match[0] if match[0] != "/" else r"\/", node["pattern"]) + "/"
                )
            case "any_text":
                return add_text_terminal(node)
            case "json_schema":
                schema = node["json_schema"] if isinstance(node["json_schema"], dict) else {}
                return add_rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}")
            case "sequence":
                return add_rule(" ".join(convert_sequence(node["elements"])) or '""')
            case "or":
                return add_rule(" | ".join(map(convert_node, node["elements"])))
            case "optional":
                return add_rule(f"{convert_node(node['content'])}?")
            case "star":
                return add_rule(f"{convert_node(node['content'])}*")
            case "repeat":
                return add_rule(
                    f"{convert_node(node['content'])}{{{node['min']},{'' if node['max'] < 0 else node['max']}}}"
                )
            case "tag" if not node["begin"] and isinstance(node["end"], str):
                end = json.dumps(node["end"], ensure_ascii=False)
                return add_rule(f"{add_text_terminal(node['content'])} {end}", lazy=True)
            case "tag" if not node["begin"]:
                return add_rule(f"{add_text_terminal(node['content'])} {convert_node(node['end'])}")
        raise ValueError(f"a node of type {node['type']!r} is not supported")

    start = convert_node(root)
    return "\n".join([f"start: {start}", *rules])


def _escape_regex(text: str) -> str:
    return "".join(character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text)
