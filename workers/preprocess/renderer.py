"""Renders turns and tools as one model's prompt text."""

import msgspec

from tokenbus.schemas.errors import make_bad_request_error, quote_text
from tokenbus.schemas.request import REASONING_EFFORTS, ChatInput
from tokenbus.workers.preprocess.escaping import ControlTokenEscaper
from tokenbus.workers.preprocess.message_adapter import adapt_messages
from tokenbus.workers.preprocess.parsed_tools import ParsedTools
from tokenbus.workers.preprocess.schema_prompt import HARMONY_SCHEMA_PREFIX, SCHEMA_PREFIX, format_missing_schema
from tokenbus.workers.preprocess.template import Template, TemplateRenderError, Variables
from tokenbus.workers.preprocess.template_detection import TemplateProfile
from tokenbus.workers.preprocess.turns import SYSTEM_ROLES, ChatTurn, join_paragraphs

_MAX_TEMPLATE_ERROR_CHARACTERS = 500


class PromptRenderer:
    def __init__(self, template: Template, profile: TemplateProfile, escaper: ControlTokenEscaper) -> None:
        self._template = template
        self._profile = profile
        self._escaper = escaper
        self._harmony_renderer = None
        if profile.family == "gpt-oss":
            # Imported only when needed, because its vocabulary takes 70 MB.
            from tokenbus.workers.preprocess.harmony import HarmonyRenderer

            self._harmony_renderer = HarmonyRenderer()

    def render_prompt(self, turns: list[ChatTurn], parsed_tools: ParsedTools | None, chat_input: ChatInput) -> str:
        """Render `turns` and `parsed_tools` with the template options of `chat_input`. May mutate `turns`."""
        variables = self._build_variables(chat_input)
        if chat_input.output_schema is not None:
            schema_text = format_missing_schema(chat_input.output_schema, turns, self._escaper)
            if schema_text:
                prefix = HARMONY_SCHEMA_PREFIX if self._harmony_renderer else SCHEMA_PREFIX
                _append_to_system_turn(turns, prefix + schema_text)
        if self._harmony_renderer:
            effort = variables.get("reasoning_effort", "medium")
            if effort not in self._profile.reasoning_efforts:
                raise make_bad_request_error("`reasoning_effort` must be low, medium or high.", "chat_template_kwargs")
            return self._harmony_renderer.render_prompt(
                turns, [*parsed_tools.definitions] if parsed_tools else [], effort
            )
        if parsed_tools and self._profile.renders_tools:
            variables["tools"] = parsed_tools.definitions
        elif parsed_tools:
            _append_to_system_turn(turns, parsed_tools.system_prompt)
        try:
            return self._template.render(adapt_messages(turns, self._profile.capabilities, self._escaper), **variables)
        except TemplateRenderError as error:
            reason = self._escaper.unescape_text(str(error))[:_MAX_TEMPLATE_ERROR_CHARACTERS]
            raise make_bad_request_error(f"The model's chat template rejects this request: {reason}") from None

    def _build_variables(self, chat_input: ChatInput) -> Variables:
        """Return the reasoning variables of `chat_input`, overridden by its `chat_template_kwargs`."""
        options = msgspec.json.decode(chat_input.template_options)
        for name in options:
            if name in self._template.reserved_variables or name in ("messages", "self"):
                raise make_bad_request_error(f"{quote_text(name)} cannot be set.", "chat_template_kwargs")
        effort = chat_input.reasoning_effort
        enable_thinking = (effort != "none") if effort else chat_input.enable_thinking
        variables: Variables = {}
        if enable_thinking is not None:
            variables["enable_thinking"] = enable_thinking
            variables["thinking"] = enable_thinking
        supported_efforts = self._profile.reasoning_efforts
        # Some templates enable and disable reasoning only through `reasoning_effort`.
        if enable_thinking is False:
            effort = "none"
        elif enable_thinking and effort is None and "medium" not in supported_efforts:
            effort = "high"
        if effort and supported_efforts:
            variables["reasoning_effort"] = _find_nearest_effort(effort, supported_efforts)
        if options:
            variables |= self._escaper.escape_json(options)
        return variables


def _append_to_system_turn(turns: list[ChatTurn], text: str) -> None:
    """Append `text` to the leading system turn, so that the prompt of the next turn has the same prefix."""
    if not turns or turns[0].role not in SYSTEM_ROLES:
        turns.insert(0, ChatTurn("system"))
    turns[0].text = join_paragraphs(turns[0].text, text)


def _find_nearest_effort(requested_effort: str, supported_efforts: tuple[str, ...]) -> str:
    """Return the closest supported effort, the higher one on a tie. Avoid switching reasoning on or off."""

    def get_sort_key(effort: str) -> tuple[bool, int, int]:
        toggles_reasoning = (effort == "none") != (requested_effort == "none")
        difference = REASONING_EFFORTS.index(effort) - REASONING_EFFORTS.index(requested_effort)
        return toggles_reasoning, abs(difference), -difference

    return min(supported_efforts, key=get_sort_key)
