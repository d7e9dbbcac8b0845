"""Edge cases of model output, each with the assistant turn that it must parse to."""

from dataclasses import dataclass, field

from tests.support.messages import make_function_tool
from tests.support.model_output import format_hermes_call, format_xml_call

STRING_SCHEMA = {"type": "string"}
OBJECT_OR_NULL = [{"type": "object"}, {"type": "null"}]
_TYPE_COERCION_PROPERTIES = {
    "code": STRING_SCHEMA,
    "tag": {"type": ["string", "null"]},
    "n": {"type": "integer"},
    "on": {"type": "boolean"},
    "any": {"anyOf": OBJECT_OR_NULL},
    "one": {"oneOf": OBJECT_OR_NULL},
    "ref": {"$ref": "#/$defs/options"},
}
TOOLS = [
    make_function_tool("ping", {}),
    make_function_tool("find", {"q": STRING_SCHEMA}, ["q"]),
    make_function_tool("save", {"text": STRING_SCHEMA}, ["text"]),
    make_function_tool("cfg", _TYPE_COERCION_PROPERTIES, **{"$defs": {"options": {"type": "object"}}}),
]


@dataclass
class ParserCase:
    """A model's `output` under the published `template`, and the expected `calls`, `content` and `reasoning`."""

    template: str
    output: str
    calls: list[tuple[str, str]] = field(default_factory=list)
    content: str = ""
    reasoning: str = ""
    is_truncated: bool = False  # The output ended at the token limit.
    fields: dict = field(default_factory=dict)  # Extra fields of the request body.

    @property
    def expected_turn(self):
        if self.is_truncated:
            finish_reason = "length"
        elif self.calls:
            finish_reason = "tool_calls"
        else:
            finish_reason = "stop"
        return self.reasoning, self.content, self.calls, finish_reason


PING_CALL = ("ping", "{}")
FIND_OAK_CALL = ("find", '{"q": "oak"}')
FIND_ELM_CALL = ("find", '{"q": "elm"}')
CALL_CONTAINING_MARKER = ("save", '{"text": "close with </tool_call> please"}')
OBJECT_JSON = '{"depth": 3}'
TWO_CALLS_OUTPUT = f"{format_hermes_call(*FIND_OAK_CALL)}\n{format_hermes_call(*FIND_ELM_CALL)}"

PARSER_CASES = {
    "empty arguments are an object": ParserCase("qwen3", format_hermes_call(*PING_CALL), [PING_CALL]),
    "two calls stay apart": ParserCase("qwen3", TWO_CALLS_OUTPUT, [FIND_OAK_CALL, FIND_ELM_CALL]),
    "the schema gives the types": ParserCase(
        "qwen3_coder",
        format_xml_call("cfg", code="1.10", tag="42", on="True"),
        [("cfg", '{"code":"1.10","tag":"42","on":true}')],
    ),
    "combined and referred schemas give types": ParserCase(
        "qwen3_coder",
        format_xml_call("cfg", any=OBJECT_JSON, one=OBJECT_JSON, ref=OBJECT_JSON),
        [("cfg", f'{{"any":{OBJECT_JSON},"one":{OBJECT_JSON},"ref":{OBJECT_JSON}}}')],
    ),
    "a raw string loses only its padding": ParserCase(
        "qwen3_coder", format_xml_call("save", text="  total += 1\n"), [("save", '{"text":"  total += 1\\n"}')]
    ),
    "a raw string keeps spaces and entities": ParserCase(
        "glm4moe",
        "<tool_call>save\n<arg_key>text</arg_key><arg_value>  a &amp; b </arg_value>\n</tool_call>",
        [("save", '{"text":"  a &amp; b "}')],
    ),
    "a marker in a string is data": ParserCase(
        "qwen3", format_hermes_call(*CALL_CONTAINING_MARKER), [CALL_CONTAINING_MARKER]
    ),
    "arguments are not serialized again": ParserCase(
        "llama3_1", '{"name": "find", "parameters": {"q": "Łódź 橋"}}', [("find", '{"q": "Łódź 橋"}')]
    ),
    "a truncated call is not repaired": ParserCase(
        "qwen3",
        '<tool_call>\n{"name": "save", "arguments": {"text": "chapter o',
        [("save", '{"text": "chapter o')],
        is_truncated=True,
    ),
    "a prompt that closes the reasoning leaves content": ParserCase("qwen3_5_nothink", "Seven.", content="Seven."),
    "a prompt that opens the reasoning leaves reasoning": ParserCase(
        "qwen3_6", "Let me cou", reasoning="Let me cou", is_truncated=True
    ),
    "a call ends reasoning that never closes": ParserCase(
        "qwen3_6", f"Check the link.\n{format_xml_call('ping')}", [PING_CALL], reasoning="Check the link."
    ),
    "a call quoted in reasoning is reasoning": ParserCase(
        "qwen3_6",
        f"Maybe {format_xml_call('ping')} No.\n</think>\n\nHi.",
        content="Hi.",
        reasoning=f"Maybe {format_xml_call('ping')} No.",
    ),
    "a repeated recipient is one call": ParserCase(
        "gptoss",
        '<|channel|>commentary to=functions.find to=functions.find<|message|>{"q": "oak"}<|call|>',
        [FIND_OAK_CALL],
    ),
    "a header without a message is skipped": ParserCase(
        "gptoss",
        "<|channel|>comment!!<|end|><|start|>assistant<|channel|>final<|message|>Ready.<|return|>",
        content="Ready.",
    ),
    "a second channel is not part of the name": ParserCase(
        "gptoss",
        '<|channel|>commentary to=functions.find<|channel|>commentary<|message|>{"q": "oak"}<|call|>',
        [FIND_OAK_CALL],
    ),
    "the recipient may come first": ParserCase(
        "gptoss",
        ' to=functions.find<|channel|>commentary <|constrain|>json<|message|>{"q": "oak"}<|call|>',
        [FIND_OAK_CALL],
    ),
    "arguments that are not JSON are passed through": ParserCase(
        "gptoss", "<|channel|>commentary to=functions.find<|message|>birch trees<|call|>", [("find", "birch trees")]
    ),
    "a long stop string does not hide a call": ParserCase(
        "qwen3", format_hermes_call(*PING_CALL), [PING_CALL], fields={"stop": ["A-VERY-LONG-STOP-WORD"]}
    ),
    "a named call parses as any other": ParserCase(
        "qwen3_coder",
        format_xml_call("find", q="pine"),
        [("find", '{"q":"pine"}')],
        fields={"tool_choice": {"type": "function", "function": {"name": "find"}}},
    ),
    "no call is parsed under none": ParserCase(
        "qwen3", format_hermes_call(*PING_CALL), content=format_hermes_call(*PING_CALL), fields={"tool_choice": "none"}
    ),
    "only the first call passes without parallel calls": ParserCase(
        "qwen3", TWO_CALLS_OUTPUT, [FIND_OAK_CALL], fields={"parallel_tool_calls": False}
    ),
}
