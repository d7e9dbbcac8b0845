"""A model's chat template, rendered in a sandbox as transformers would render it."""

import contextlib
import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenbus.storage.tokenizer_store import TokenizerFiles, parse_json_file
from tokenbus.workers.preprocess.loop_optimizer import insert_loop_breaks

type Variables = dict[str, Any]

_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_ATTRIBUTES = {
    str: frozenset({"startswith", "endswith", "strip", "lstrip", "rstrip", "split"}),
    dict: frozenset({"get", "items"}),
    LoopContext: frozenset({"first", "last", "index", "index0", "previtem", "nextitem"}),
}


class TemplateRenderError(Exception):
    """The template called `raise_exception` or failed while rendering."""


class ToolDefinition(dict[str, Any]):
    """A tool definition or its `function` member. Caches its JSON, because every request of an agent renders it."""

    def __init__(self, fields: Variables) -> None:
        super().__init__(fields)
        self._json_cache: dict[object, str] = {}


class _GenerationTag(Extension):
    """The `generation` tag, which marks assistant text for training. Renders its body unchanged."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Most lookups are dict keys such as `message.role`, which the base class tries only after an AttributeError.
        if type(obj) in (dict, ToolDefinition) and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        # These attributes expose nothing unsafe, and the base class's checks would dominate the render time.
        if attribute in _SAFE_ATTRIBUTES.get(type(obj), ()):
            return getattr(obj, attribute)
        if type(obj) is Namespace and not attribute.startswith("_"):  # Its values have already been checked.
            with contextlib.suppress(AttributeError):
                return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _encode_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    json_cache = value._json_cache if isinstance(value, ToolDefinition) else {}
    cache_key = (ensure_ascii, indent, tuple(separators) if separators else separators, sort_keys)
    if cache_key not in json_cache:
        json_cache[cache_key] = json.dumps(
            value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )
    return json_cache[cache_key]


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_SANDBOX.filters["tojson"] = _encode_json
_SANDBOX.globals |= {
    "raise_exception": _raise_template_error,
    "strftime_now": lambda pattern: datetime.now().strftime(pattern),
}


class Template:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self.reserved_variables: Variables = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            **special_tokens,
        }
        try:
            self._jinja_template = _SANDBOX.from_string(insert_loop_breaks(_SANDBOX.parse(source)))
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of its chat template: {error.message}") from None
        # Every render copies the globals, which is slow for a ChainMap.
        self._jinja_template.globals = dict(self._jinja_template.globals)

    def render(self, messages: list[Variables], **variables: object) -> str:
        try:
            return self._jinja_template.render(self.reserved_variables, messages=messages, **variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateRenderError(str(error)) from error


def load_template(files: TokenizerFiles) -> Template | None:
    """Return the chat template in `files`, or None if there is none, as for a base model."""
    config = parse_json_file(files, "special_tokens_map.json", dict[str, Any])
    config = config | parse_json_file(files, "tokenizer_config.json", dict[str, Any])
    source = (
        files.get("chat_template.jinja", b"").decode("utf-8-sig")
        or parse_json_file(files, "chat_template.json", dict[str, Any]).get("chat_template")
        or config.get("chat_template")
    )
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return Template(source, special_tokens) if source else None
