"""The tool call and reasoning formats of each model family.

Template detection, the parser and the constraint grammar are all derived from these definitions.
"""

from dataclasses import dataclass, replace
from typing import Literal

# A literal, split into parts. The parser matches each part separately and allows any whitespace around it.
type LiteralParts = tuple[str, ...]


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers before and after a model's reasoning."""

    open: str
    close: str


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are a JSON object."""


@dataclass(frozen=True)
class JsonEnvelope:
    """The call is one JSON object, with the tool name under "name" and the arguments under `arguments_key`."""

    arguments_key: str


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument is enclosed in tags. A string value is written unescaped, and any other value as JSON.

    An argument is: key_open KEY key_close padding VALUE padding value_close argument_suffix
    """

    key_open: str
    key_close: LiteralParts
    value_close: str
    argument_suffix: str = ""
    padding: str = ""  # Not part of the value.
    json_key_close: str | None = None  # If set, replaces `key_close` before a value that is not a string.


@dataclass(frozen=True)
class UnquotedKeyArguments:
    """Like JSON, but keys are unquoted, and strings are written unescaped between two `quote` markers."""

    quote: str


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """The syntax of a family's tool calls.

    A section is: section_open CALL [call_separator CALL]... section_close
    A CALL is:    call_open before_name NAME [id_separator ID] after_name ARGUMENTS call_close
    """

    section_open: LiteralParts = ()
    call_open: str = ""
    before_name: str = ""
    id_separator: str = ""
    after_name: str = ""
    arguments: JsonArguments | JsonEnvelope | TaggedArguments | UnquotedKeyArguments
    call_close: LiteralParts = ()
    call_separator: str = ""
    section_close: LiteralParts = ()
    # A call's id in the prompt: the client's id, a hash of nine characters, or ("counted") the call's index in the
    # conversation.
    id_style: Literal["client", "nine_characters", "counted"] = "client"
    optional_trigger: str = ""  # A marker that the model may write before its calls, although the template does not.
    single_call_only: bool = False  # A turn has at most one call.
    stop_tokens: LiteralParts = ()  # Tokens that end a turn, even if the engine does not list them as EOS tokens.
    answer_open: str = ""  # The header of the final message. Set only if the output is a list of Harmony messages.

    @property
    def trigger(self) -> str:
        """The marker that ends the text and starts the calls. Empty if a call is recognized only by its JSON."""
        return (self.section_open[0] if self.section_open else self.call_open).strip()

    def format_call_prefix(self, name: str, call_id: str) -> str:
        """Return the text between `call_open` and the arguments, for a call of the tool `name`."""
        if isinstance(self.arguments, JsonEnvelope):
            return f'{{"name": "{name}", "{self.arguments.arguments_key}": '
        id_text = self.id_separator + call_id if self.id_separator else ""
        return self.before_name + name + id_text + self.after_name

    @property
    def call_suffix(self) -> str:
        """The text after a call's arguments."""
        envelope_close = "}" if isinstance(self.arguments, JsonEnvelope) else ""
        return envelope_close + "".join(self.call_close)


def _make_dsml_family(section_tag: str, tag_separator: str = "") -> ModelFamily:
    """Return a variant of DeepSeek's DSML format. `tag_separator` is the text between "｜DSML｜" and a tag name."""
    tag_prefix = "｜DSML｜" + tag_separator
    return ModelFamily(
        section_open=(f"<{tag_prefix}{section_tag}>\n",),
        call_open=f"<{tag_prefix}invoke",
        before_name=' name="',
        after_name='">\n',
        arguments=TaggedArguments(
            key_open=f'<{tag_prefix}parameter name="',
            key_close=('" string="true">',),
            value_close=f"</{tag_prefix}parameter>",
            argument_suffix="\n",
            json_key_close='" string="false">',
        ),
        call_close=(f"</{tag_prefix}invoke>",),
        call_separator="\n",
        section_close=(f"\n</{tag_prefix}{section_tag}>",),
    )


_DEEPSEEK = ModelFamily(
    section_open=("<｜tool▁calls▁begin｜>",),
    call_open="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    arguments=JsonArguments(),
    call_close=("<｜tool▁call▁end｜>",),
    section_close=("<｜tool▁calls▁end｜>",),
)
_MISTRAL = ModelFamily(
    call_open="[TOOL_CALLS]", after_name="[ARGS]", arguments=JsonArguments(), id_style="nine_characters"
)

FAMILIES = {
    "hermes": ModelFamily(
        call_open="<tool_call>\n",
        arguments=JsonEnvelope("arguments"),
        call_close=("\n</tool_call>",),
        call_separator="\n",
    ),
    "qwen-xml": ModelFamily(
        call_open="<tool_call>\n",
        before_name="<function=",
        after_name=">\n",
        arguments=TaggedArguments(
            key_open="<parameter=", key_close=(">",), value_close="</parameter>", argument_suffix="\n", padding="\n"
        ),
        call_close=("</function>\n", "</tool_call>"),
        call_separator="\n",
    ),
    "glm-4.5": ModelFamily(
        call_open="<tool_call>",
        after_name="\n",
        arguments=TaggedArguments(
            key_open="<arg_key>",
            key_close=("</arg_key>\n", "<arg_value>"),
            value_close="</arg_value>",
            argument_suffix="\n",
        ),
        call_close=("</tool_call>",),
        call_separator="\n",
    ),
    "glm-4.7": ModelFamily(
        call_open="<tool_call>",
        arguments=TaggedArguments(
            key_open="<arg_key>", key_close=("</arg_key>", "<arg_value>"), value_close="</arg_value>"
        ),
        call_close=("</tool_call>",),
    ),
    "minimax-m2": ModelFamily(
        section_open=("<minimax:tool_call>\n",),
        call_open="<invoke",
        before_name=' name="',
        after_name='">\n',
        arguments=TaggedArguments(
            key_open='<parameter name="', key_close=('">',), value_close="</parameter>", argument_suffix="\n"
        ),
        call_close=("</invoke>",),
        call_separator="\n",
        section_close=("\n</minimax:tool_call>",),
    ),
    "kimi-k2": ModelFamily(
        section_open=("<|tool_calls_section_begin|>",),
        call_open="<|tool_call_begin|>",
        before_name="functions.",
        id_separator=":",
        after_name="<|tool_call_argument_begin|>",
        arguments=JsonArguments(),
        call_close=("<|tool_call_end|>",),
        section_close=("<|tool_calls_section_end|>",),
        id_style="counted",
    ),
    "deepseek-v3": replace(
        _DEEPSEEK,
        before_name="function<｜tool▁sep｜>",
        after_name="\n```json\n",
        call_close=("\n```", *_DEEPSEEK.call_close),
        call_separator="\n",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "deepseek-v3.2": _make_dsml_family("function_calls"),
    "deepseek-v4": _make_dsml_family("tool_calls"),
    "deepseek-v4.1": _make_dsml_family("calls", tag_separator=" "),
    "mistral-nemo": ModelFamily(
        section_open=("[TOOL_CALLS]", "["),
        arguments=JsonEnvelope("arguments"),
        call_separator=", ",
        section_close=("]",),
        id_style="nine_characters",
    ),
    "mistral-small": replace(_MISTRAL, id_separator="[CALL_ID]"),
    "mistral": _MISTRAL,
    "gemma-4": ModelFamily(
        call_open="<|tool_call>",
        before_name="call:",
        arguments=UnquotedKeyArguments('<|"|>'),
        call_close=("<tool_call|>",),
        stop_tokens=("<|tool_response>",),
    ),
    "gpt-oss": ModelFamily(
        call_open="<|channel|>commentary to=functions.",
        after_name=" <|constrain|>json<|message|>",
        arguments=JsonArguments(),
        single_call_only=True,
        stop_tokens=("<|call|>", "<|return|>"),
        answer_open="<|channel|>final<|message|>",
    ),
    # Must be last: detection tries the families in order, and this markerless JSON also occurs inside other formats.
    "llama-3": ModelFamily(
        arguments=JsonEnvelope("parameters"),
        call_separator=";",
        optional_trigger="<|python_tag|>",
        single_call_only=True,
    ),
}
# Used for chat templates that do not support tools.
FALLBACK_FAMILY = "hermes"

REASONING_FORMATS = {
    "gpt-oss": ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    "gemma-4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "think": ReasoningFormat("<think>", "</think>"),
}
