"""A tool call in the format of each model family, and a pipeline that parses it."""

import functools
import re
from pathlib import Path

from tests.support.model import FAMILY_TOKEN_PATTERN
from tests.support.pipeline import Pipeline

MODELS_PAGE = Path(__file__).parents[2] / "docs" / "models.md"
ARGUMENTS_JSON = '{"q": "oak", "n": 2}'


def format_dsml_call(block_tag, separator=""):
    """Return the sample call in DeepSeek's DSML markup, inside `block_tag`. `separator` precedes each tag name."""
    prefix = f"｜DSML｜{separator}"
    return (
        f'<{prefix}{block_tag}>\n<{prefix}invoke name="find">\n'
        f'<{prefix}parameter name="q" string="true">oak</{prefix}parameter>\n'
        f'<{prefix}parameter name="n" string="false">2</{prefix}parameter>\n</{prefix}invoke>\n</{prefix}{block_tag}>'
    )


SAMPLE_CALLS = {
    "hermes": f'<tool_call>\n{{"name": "find", "arguments": {ARGUMENTS_JSON}}}\n</tool_call>',
    "qwen-xml": "<tool_call>\n<function=find>\n<parameter=q>\noak\n</parameter>\n"
    "<parameter=n>\n2\n</parameter>\n</function>\n</tool_call>",
    "glm-4.5": "<tool_call>find\n<arg_key>q</arg_key>\n<arg_value>oak</arg_value>\n<arg_key>n</arg_key>\n"
    "<arg_value>2</arg_value>\n</tool_call>",
    "glm-4.7": "<tool_call>find<arg_key>q</arg_key><arg_value>oak</arg_value><arg_key>n</arg_key>"
    "<arg_value>2</arg_value></tool_call>",
    "minimax-m2": '<minimax:tool_call>\n<invoke name="find">\n<parameter name="q">oak</parameter>\n'
    '<parameter name="n">2</parameter>\n</invoke>\n</minimax:tool_call>',
    "kimi-k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0"
    f"<|tool_call_argument_begin|>{ARGUMENTS_JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "deepseek-v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>find\n"
    f"```json\n{ARGUMENTS_JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-v3.1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>find<｜tool▁sep｜>{ARGUMENTS_JSON}<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "deepseek-v3.2": format_dsml_call("function_calls"),
    "deepseek-v4": format_dsml_call("tool_calls"),
    "deepseek-v4.1": format_dsml_call("calls", " "),
    "mistral-nemo": f'[TOOL_CALLS][{{"name": "find", "arguments": {ARGUMENTS_JSON}}}]',
    "mistral-small": f"[TOOL_CALLS]find[CALL_ID]a1B2c3D4e[ARGS]{ARGUMENTS_JSON}",
    "mistral": f"[TOOL_CALLS]find[ARGS]{ARGUMENTS_JSON}",
    "gemma-4": '<|tool_call>call:find{n:2,q:<|"|>oak<|"|>}<tool_call|>',
    "gpt-oss": f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ARGUMENTS_JSON}",
    "llama-3": f'{{"name": "find", "parameters": {ARGUMENTS_JSON}}}',
}

MINIMAL_TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{% endfor %}<|turn|>assistant\n"


@functools.cache
def load_family_pipeline(family_name):
    """Return a pipeline for `family_name`. A comment in its template adds the sample's markers to the tokenizer."""
    markup = SAMPLE_CALLS[family_name] + ("<|start|><|end|>" if family_name == "gpt-oss" else "<think></think>")
    return Pipeline(
        MINIMAL_TEMPLATE + "{# " + markup + " #}", family=family_name, extra_tokens=FAMILY_TOKEN_PATTERN.findall(markup)
    )


def read_documented_families():
    """Return a mapping from each published template's name to its family, as listed in docs/models.md."""
    table = MODELS_PAGE.read_text().partition("## Published templates")[2]
    rows = re.findall(r"^\| `?([\w. -]+?)`? \|[^|]*\| (.*) \|$", table, re.MULTILINE)
    return {name: family for family, names in rows for name in re.findall(r"`(\w+)`", names)}
