"""Detects a chat template's model family and capabilities by rendering short probe conversations.

A probe is a string with one letter per item: (s)ystem, (d)eveloper, (u)ser or (a)ssistant message, (t)hinking,
tool (c)all or tool (r)esult. It passes if the text of each item is rendered exactly once and in order. The items of
uppercase letters may be rendered at any position.
"""

import itertools
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tokenbus.formats.families import FALLBACK_FAMILY, FAMILIES, REASONING_FORMATS, JsonEnvelope, ModelFamily
from tokenbus.formats.serializer import make_prompt_call_id, serialize_arguments
from tokenbus.schemas.request import REASONING_EFFORTS
from tokenbus.schemas.stored.items import Message, PromptItem, Reasoning, Role, ToolCallItem, ToolResultItem
from tokenbus.workers.preprocess.escaping import ControlTokenEscaper
from tokenbus.workers.preprocess.message_adapter import TemplateCapabilities, adapt_messages
from tokenbus.workers.preprocess.template import Template, TemplateRenderError
from tokenbus.workers.preprocess.turns import group_turns

_TOOL_NAME = "probe_tool"
_TOOL_DESCRIPTION = "Probe-description"
_PARAMETER_NAME = "probe_key"
_TOOL_SCHEMA = {
    "type": "object",
    "properties": {_PARAMETER_NAME: {"type": "string", "description": "A key."}},
    "required": [_PARAMETER_NAME],
}
_TOOLS = [
    {"type": "function", "function": {"name": _TOOL_NAME, "description": _TOOL_DESCRIPTION, "parameters": _TOOL_SCHEMA}}
]
_ROLES_BY_LETTER: dict[str, Role] = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
_NO_OP_ESCAPER = ControlTokenEscaper([])


class _CapabilityTest(NamedTuple):
    field_name: str  # Of TemplateCapabilities.
    candidate_values: list[Any]  # In order of preference.
    probes: list[str]


_TEXT_TESTS = [
    _CapabilityTest("requires_content_parts", [False, True], ["u", "uau"]),
    _CapabilityTest("requires_alternating_roles", [False, True], ["uu", "uaau"]),
    _CapabilityTest("required_user_position", ["none", "anywhere", "first"], ["au", "a"]),
]
_TOOL_CALL_TESTS = [
    _CapabilityTest("supports_parallel_calls", [True, False], ["uCCRR"]),
    _CapabilityTest("call_text_position", ["inline", "in_result"], ["uAcr"]),
    _CapabilityTest("call_text_position", ["inline", "own_turn"], ["uacr", "uacrau"]),
    _CapabilityTest("supports_user_after_result", [True, False], ["ucru"]),
    _CapabilityTest("reasoning_key", ["reasoning_content", "reasoning", "thinking", "part"], ["utcr"]),
]
_DEVELOPER_ROLE_TEST = _CapabilityTest("supports_developer_role", [True, False], ["du", "sdu", "uadu", "ud"])
_SYSTEM_PROBES = ["su", "Suau", "ssu", "uasu", "us"]
_SYSTEM_PROBES_WITH_CALLS = ["Sucr", "ucrs"]


@dataclass(frozen=True)
class TemplateProfile:
    family: str | None  # None if the template uses a tool call format that is not in FAMILIES.
    reasoning_format: str | None
    capabilities: TemplateCapabilities
    renders_tools: bool  # Whether the template renders the `tools` variable.
    reasoning_efforts: tuple[str, ...]  # The accepted values of `reasoning_effort`.


def probe_template(template: Template, family: str | None = None) -> TemplateProfile:
    """Return the profile of `template`. If `family` is set, it overrides family detection."""
    prober = _TemplateProber(template)
    if family == "gpt-oss" or (family is None and FAMILIES["gpt-oss"].answer_open in prober.render_probe("uau")):
        return TemplateProfile(
            family="gpt-oss",
            reasoning_format="gpt-oss",
            capabilities=TemplateCapabilities(),
            renders_tools=True,
            reasoning_efforts=("low", "medium", "high"),
        )
    prober.detect_capabilities(_TEXT_TESTS)
    renders_tools = _TOOL_DESCRIPTION in prober.render_probe("u", tools=_TOOLS)
    family = prober.detect_family(family, renders_tools)
    if family:
        prober.detect_capabilities(_TOOL_CALL_TESTS)
    system_probes = _SYSTEM_PROBES + _SYSTEM_PROBES_WITH_CALLS if family else _SYSTEM_PROBES
    prober.detect_capabilities([_CapabilityTest("system_position", ["anywhere", "first", "nowhere"], system_probes)])
    if "developer" in template.source:
        prober.detect_capabilities([_DEVELOPER_ROLE_TEST])
    efforts: tuple[str, ...] = ()
    if "reasoning_effort" in template.source:
        efforts = tuple(effort for effort in REASONING_EFFORTS if prober.render_probe("u", reasoning_effort=effort))
    return TemplateProfile(
        family=family,
        reasoning_format=_detect_reasoning_format(template.source),
        capabilities=prober.capabilities,
        renders_tools=renders_tools,
        reasoning_efforts=efforts,
    )


def render_sample_turns(template: Template, profile: TemplateProfile) -> str:
    """Return the prompt of a short conversation between user and assistant."""
    prober = _TemplateProber(template)
    prober.capabilities = profile.capabilities
    return prober.render_probe("uauau")


def find_image_placeholder(template: Template) -> str:
    """Return the text that `template` renders for an image part, or "" if it does not support images."""
    text = _make_probe_text(0)
    text_part = {"type": "text", "text": text}
    try:
        text_prompt = template.render([{"role": "user", "content": [text_part]}])
        image_prompt = template.render([{"role": "user", "content": [text_part, {"type": "image"}]}])
    except TemplateRenderError:
        return ""
    if "'type'" in image_prompt:  # The template rendered the repr of the parts.
        return ""
    # The placeholder follows the text, or precedes it if the template renders images first.
    text_prefix, _, text_suffix = text_prompt.partition(text)
    image_prefix, _, image_suffix = image_prompt.partition(text)
    return (image_prefix.removeprefix(text_prefix) + image_suffix.removesuffix(text_suffix)).strip()


def _detect_reasoning_format(source: str) -> str | None:
    for name, reasoning_format in REASONING_FORMATS.items():
        if name != "gpt-oss" and (reasoning_format.close in source or reasoning_format.open.strip() in source):
            return name
    return None


class _TemplateProber:
    """Renders probes with the capabilities and family detected so far."""

    def __init__(self, template: Template) -> None:
        self.capabilities = TemplateCapabilities()
        self._template = template
        self._family: ModelFamily | None = None

    def render_probe(self, probe: str, **variables: object) -> str:
        """Return the prompt for `probe`, or "" if the template rejects it."""
        if "c" in probe.lower() and not self.capabilities.text_call_family:
            variables["tools"] = _TOOLS
        turns = group_turns(_build_probe_items(probe.lower()), self._family, _NO_OP_ESCAPER)
        try:
            return self._template.render(adapt_messages(turns, self.capabilities, _NO_OP_ESCAPER), **variables)
        except TemplateRenderError:
            return ""

    def detect_capabilities(self, tests: list[_CapabilityTest]) -> None:
        """Set the field of each test to the first candidate with which all its probes pass, if there is one."""
        for test in tests:
            previous_capabilities = self.capabilities
            for value in test.candidate_values:
                self.capabilities = replace(previous_capabilities, **{test.field_name: value})
                if all(map(self._passes_probe, test.probes)):
                    break
            else:
                self.capabilities = previous_capabilities

    def detect_family(self, configured_family: str | None, renders_tools: bool) -> str | None:
        """Return the name of the family whose tool call format the template renders, and update `capabilities`.

        If the template renders no calls, they are serialized as text in `configured_family` or FALLBACK_FAMILY.
        Return None if the template uses an unknown format and no family is configured.
        """
        text_capabilities = self.capabilities
        call_capabilities = None  # Set once the template has rendered a call, in any format.
        family_names = [configured_family] if configured_family else list(FAMILIES)
        for match_whitespace, use_string_arguments, use_null_content in itertools.product(
            (True, False), (True, False), (False, True)
        ):
            self.capabilities = replace(
                text_capabilities, accepts_string_arguments=use_string_arguments, requires_null_content=use_null_content
            )
            for family_name in family_names:
                self._family = FAMILIES[family_name]
                prompt = self.render_probe("ucr")
                if _contains_probe_call(prompt, self._family, match_whitespace):
                    return family_name
                # The call is rendered in another format. Object arguments take precedence over string arguments.
                if _make_probe_text(1) in prompt and not (use_string_arguments and call_capabilities):
                    call_capabilities = self.capabilities
        self.capabilities = call_capabilities or text_capabilities
        if call_capabilities or (renders_tools and not configured_family and not self._describes_fallback_format()):
            self._family = FAMILIES[configured_family] if configured_family else None
            return configured_family
        family_name = configured_family or FALLBACK_FAMILY
        self._family = FAMILIES[family_name]
        self.capabilities = replace(text_capabilities, text_call_family=self._family)
        return family_name

    def _describes_fallback_format(self) -> bool:
        """Return True if the template's tool instructions show the call format of FALLBACK_FAMILY."""
        return re.search(r'<tool_call>\s*\{"name"', self.render_probe("u", tools=_TOOLS)) is not None

    def _passes_probe(self, probe: str) -> bool:
        variables = {"enable_thinking": True, "thinking": True} if "t" in probe else {}
        prompt = self.render_probe(probe, **variables)
        offsets = [prompt.find(_make_probe_text(index)) for index, letter in enumerate(probe) if letter.islower()]
        has_each_text_once = all(prompt.count(_make_probe_text(index)) == 1 for index in range(len(probe)))
        has_part_repr = "'type': 'text'" in prompt  # The template printed the list of content parts, not their text.
        return has_each_text_once and offsets == sorted(offsets) and not has_part_repr


def _make_probe_text(item_index: int) -> str:
    return f"Probe{item_index}word"


def _build_probe_items(probe: str) -> list[PromptItem]:
    items: list[PromptItem] = []
    call_counter = itertools.count()
    result_counter = itertools.count()
    for index, letter in enumerate(probe):
        text = _make_probe_text(index)
        if letter == "c":
            items.append(
                ToolCallItem(f"probeid0{next(call_counter)}", _TOOL_NAME, f'{{"{_PARAMETER_NAME}": "{text}"}}')
            )
        elif letter == "r":
            items.append(ToolResultItem(f"probeid0{next(result_counter)}", text))
        elif letter == "t":
            items.append(Reasoning(text))
        else:
            items.append(Message(_ROLES_BY_LETTER[letter], text))
    return items


def _contains_probe_call(prompt: str, family: ModelFamily, match_whitespace: bool) -> bool:
    """Return True if `prompt` contains the tool call of the probe "ucr" in the format of `family`."""
    if family.id_style == "counted":
        call_id = "0"
    else:
        call_id = make_prompt_call_id(family, client_id="probeid00", tool_name=_TOOL_NAME, call_index=0)
    expected_call = "".join(family.section_open) + family.call_open + family.format_call_prefix(_TOOL_NAME, call_id)
    expected_call += serialize_arguments(family, {_PARAMETER_NAME: _make_probe_text(1)})
    if not isinstance(family.arguments, JsonEnvelope):  # In an envelope, an id may follow the arguments.
        expected_call += family.call_suffix
    if match_whitespace:
        return expected_call in prompt
    return "".join(expected_call.split()) in "".join(prompt.split())
