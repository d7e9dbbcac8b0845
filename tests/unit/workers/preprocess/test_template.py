"""The rendering optimizations keep the restrictions of the Jinja sandbox, and change no prompt."""

import pytest

from tests.support.templates import read_template
from tokenbus.workers.preprocess.template import Template, TemplateRenderError

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "expression",
    [
        "messages[0].__class__.__name__",
        "messages[0].content.__class__.__name__",
        "messages[0].clear()",
        "namespace().__class__.__name__",
        "namespace()._Namespace__attrs.keys()",
        "namespace(f='{0.__class__.__name__}'.format).f(1)",
    ],
)
def test_render_fails_when_template_accesses_python_internals(expression):
    with pytest.raises(TemplateRenderError, match="unsafe"):
        Template("{{ " + expression + " }}", {}).render(MESSAGES)


def test_namespace_returns_assigned_attributes_and_leaves_others_undefined():
    source = "{% set ns = namespace(a=1) %}{% set ns.a = ns.a + 1 %}{{ ns.a }} {{ ns.b is defined }}"
    assert Template(source, {}).render(MESSAGES) == "2 False"


@pytest.mark.parametrize(
    ("body", "expected_output", "expected_iterations"),
    [
        ("{% if not ns.done %}{{ n }}{% set ns.done = n > 1 %}{% endif %}", "012", 4),
        ("{% if ns.done %}{% elif n > 1 %}{% set ns.done = true %}{% else %}{{ n }}{% endif %}", "01", 4),
        ("{% if not ns.done %}{% set ns.done = true %}{% else %}{{ n }}{% endif %}", "12345", 6),
        ("{% if ns.done %}{{ n }}{% endif %}{% set ns.done = n > 1 %}", "345", 6),
        ("{% if not loop.first %}{{ n }}{% endif %}", "12345", 6),
        ("{% if n.real %}{{ n }}{% endif %}", "12345", 6),
    ],
)
def test_loop_exits_early_only_when_remaining_iterations_have_no_effect(body, expected_output, expected_iterations):
    source = "{% set ns = namespace(done=false) %}{% for n in numbers %}" + body + "{% endfor %}"
    numbers = iter(range(6))
    assert Template(source, {}).render([], numbers=numbers) == expected_output
    assert 6 - len(list(numbers)) == expected_iterations


def test_gemma_template_renders_same_prompt_with_and_without_loop_breaks(monkeypatch):
    call = {"id": "a", "type": "function", "function": {"name": "find", "arguments": {"q": "oak"}}}
    turn = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Ok"},
    ]
    messages = [*MESSAGES, *turn, *turn, {"role": "assistant", "content": "Done."}] * 3
    optimized_prompt = Template(read_template("gemma4"), {}).render(messages)
    monkeypatch.setattr("tokenbus.workers.preprocess.template.insert_loop_breaks", lambda tree: tree)
    assert (
        optimized_prompt == Template(read_template("gemma4"), {}).render(messages) and optimized_prompt.count("Ok") == 6
    )
