"""One stack for this package, with an engine for each chat template that it needs."""

import contextlib
import functools

import pytest

from tests.support.mock_vllm import MockVllmEngine
from tests.support.model import FAMILY_TOKEN_PATTERN, HARMONY_TOKENS, build_model
from tests.support.stack import Stack
from tests.support.templates import read_template
from tests.support.turns import run_turn

PUBLISHED_TEMPLATE_NAMES = [
    "qwen3",
    "qwen3_coder",
    "qwen3_5_nothink",
    "qwen3_6",
    "glm4moe",
    "llama3_1",
    "mistral_nemo",
    "deepseekv3",
    "gptoss",
    "smollm2",
    "lfm2",
]
KIMI_TEMPLATE = (
    "{% if tools %}<|im_system|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}<|im_middle|>"
    "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>{{ call.id }}"
    "<|tool_call_argument_begin|>{{ call.function.arguments }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant<|im_middle|>"
)
PLAIN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
# Renders the template variables that it receives.
VARIABLE_ECHO_TEMPLATE = (
    "effort={{ reasoning_effort }} thinking={{ enable_thinking }} note={{ note }}\n" + PLAIN_TEMPLATE
)


@pytest.fixture(scope="package")
def shared_stack(tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")
    (directory / "variable-echo.jinja").write_text(VARIABLE_ECHO_TEMPLATE)
    options = ("--family", "as-xml=qwen-xml", "--chat-template", f"variable-echo={directory / 'variable-echo.jinja'}")
    sources = {name: read_template(name) for name in PUBLISHED_TEMPLATE_NAMES} | {
        "kimi": KIMI_TEMPLATE,
        "as-xml": PLAIN_TEMPLATE,
        "variable-echo": PLAIN_TEMPLATE,
    }
    with contextlib.ExitStack() as exit_stack:
        engines = []
        for name, source in sources.items():
            special_tokens = FAMILY_TOKEN_PATTERN.findall(source) + (HARMONY_TOKENS if name == "gptoss" else [])
            model = build_model(directory / name, chat_template=source, special=special_tokens, small=True)
            engines.append(exit_stack.enter_context(MockVllmEngine(model, name=name)))
        yield exit_stack.enter_context(Stack(directory, *engines, options=options))


@pytest.fixture
def turn(api_variant, client):
    """`turn(engine, messages, **fields)` sends a request in Chat Completions format through `api_variant`."""
    return functools.partial(run_turn, api_variant, client)
