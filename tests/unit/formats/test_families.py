"""Template detection, the parser and the grammar agree on each model family's tool call format."""

import functools
import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.support.family_samples import SAMPLE_CALLS, load_family_pipeline
from tests.support.messages import DEFAULT_MESSAGES, make_function_tool
from tests.support.pipeline import parse_choice_calls, split_randomly
from tokenbus.engine.constraints import convert_to_lark
from tokenbus.formats.families import FAMILIES
from tokenbus.formats.serializer import make_prompt_call_id, serialize_arguments, serialize_calls
from tokenbus.workers.preprocess.template import Template
from tokenbus.workers.preprocess.template_detection import probe_template

EXPECTED_CALL = ("find", {"q": "oak", "n": 2})
TOOLS = [
    make_function_tool("find", {"q": {"type": "string"}, "n": {"type": "integer"}}, ["q"]),
    make_function_tool("ping", {}),
]


@functools.cache
def load_grammar_tokenizer(family_name):
    model = load_family_pipeline(family_name).model
    return LLTokenizer(model.tokenizer_json, eos_token=model.eos_id)


def is_accepted_by_grammar(family_name, output, **fields):
    """Return whether the grammar of a request with `fields` accepts `output` as a complete generation."""
    pipeline = load_family_pipeline(family_name)
    _, prompt = pipeline.preprocess(DEFAULT_MESSAGES, **{"tools": TOOLS, **fields})
    lark = convert_to_lark(json.loads(prompt.structured_output.source)["format"])
    matcher = LLMatcher(load_grammar_tokenizer(family_name), LLMatcher.grammar_from_lark(lark), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(pipeline.model.encode(output)) and matcher.is_accepting()


def format_reasoning(family_name):
    if family_name == "gpt-oss":
        return "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    return "<think>\nHm.\n</think>\n\n"


def format_content(family_name, text):
    return FAMILIES[family_name].answer_open + text


def test_every_family_has_a_sample_call():
    assert SAMPLE_CALLS.keys() == FAMILIES.keys()


@pytest.mark.parametrize("family_name", sorted(SAMPLE_CALLS.keys() - {"gpt-oss"}))
def test_probe_template_detects_family_when_template_renders_its_format(family_name):
    family = FAMILIES[family_name]
    call_id = "0" if family.id_style == "counted" else make_prompt_call_id(family, "probeid00", "probe_tool", 0)
    call = serialize_calls(family, [("probe_tool", call_id, serialize_arguments(family, {"probe_key": "Probe1word"}))])
    source = "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}{{ call }}{% endif %}{% endfor %}"
    assert probe_template(Template(source, {"call": call})).family == family_name


@pytest.mark.parametrize("family_name", SAMPLE_CALLS)
def test_parser_returns_sample_call_at_every_chunk_boundary(family_name):
    pipeline = load_family_pipeline(family_name)
    ids = pipeline.model.encode(format_reasoning(family_name) + SAMPLE_CALLS[family_name])
    for offset in range(len(ids)):
        choice = pipeline.parse_output([ids[:offset], ids[offset:]], tools=TOOLS)
        assert parse_choice_calls(choice) == [EXPECTED_CALL]
        assert (choice["message"]["content"], choice["message"]["reasoning_content"]) == (None, "Hm.")


@pytest.mark.parametrize("family_name", SAMPLE_CALLS)
def test_parser_does_not_complete_call_when_output_is_truncated(family_name):
    pipeline = load_family_pipeline(family_name)
    ids = pipeline.model.encode(SAMPLE_CALLS[family_name])
    for length in range(1, len(ids)):
        choice = pipeline.parse_output([ids[:length]], finish_reason="length", tools=TOOLS)
        assert choice["finish_reason"] == "length"
        for call in choice["message"].get("tool_calls", []):
            arguments = call["function"]["arguments"]
            assert not arguments.endswith("}") or json.loads(arguments) == EXPECTED_CALL[1]


@pytest.mark.parametrize("family_name", SAMPLE_CALLS)
def test_parser_result_is_independent_of_chunking_when_output_is_corrupted(family_name):
    pipeline = load_family_pipeline(family_name)
    rng = random.Random(family_name)
    valid_ids = pipeline.model.encode(format_reasoning(family_name) + "Well.\n" + SAMPLE_CALLS[family_name] * 2 + " 🦉")
    for _ in range(150):
        ids = [token_id for token_id in valid_ids if rng.random() > 0.05]
        for _ in range(rng.randrange(4)):
            ids.insert(rng.randrange(len(ids)), rng.choice(valid_ids))
        finish_reason = rng.choice(["stop", "length"])
        ids = ids[: rng.randint(len(ids) // 2, len(ids))]
        results = [
            pipeline.parse_output(chunks, finish_reason=finish_reason, tools=TOOLS)
            for chunks in ([ids], split_randomly(ids, rng))
        ]
        for result in results:
            for call in result["message"].get("tool_calls", []):
                del call["id"]  # Call ids are random.
        assert results[0] == results[1], pipeline.model.decode(ids)


@pytest.mark.parametrize("family_name", SAMPLE_CALLS)
def test_grammar_accepts_only_reasoning_and_the_named_call_when_tool_choice_is_named(family_name):
    fields = {"tool_choice": {"type": "function", "function": {"name": "find"}}}
    assert is_accepted_by_grammar(family_name, SAMPLE_CALLS[family_name], **fields)
    assert is_accepted_by_grammar(family_name, format_reasoning(family_name) + SAMPLE_CALLS[family_name], **fields)
    assert not is_accepted_by_grammar(family_name, format_content(family_name, "No."), **fields)
    assert not is_accepted_by_grammar(family_name, SAMPLE_CALLS[family_name].replace("find", "ping"), **fields)
    assert not is_accepted_by_grammar(family_name, SAMPLE_CALLS[family_name].replace("2", "x"), **fields)
    assert not is_accepted_by_grammar(family_name, SAMPLE_CALLS[family_name] * 2, **fields)


@pytest.mark.parametrize("family_name", SAMPLE_CALLS)
def test_grammar_accepts_text_or_allowed_calls_when_tools_are_restricted(family_name):
    def restrict_tools(tool_name):
        return {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": tool_name}]}}

    assert is_accepted_by_grammar(family_name, format_content(family_name, "Just text."), **restrict_tools("find"))
    assert is_accepted_by_grammar(
        family_name, format_reasoning(family_name) + format_content(family_name, "Just text."), **restrict_tools("find")
    )
    assert is_accepted_by_grammar(
        family_name, format_reasoning(family_name) + SAMPLE_CALLS[family_name], **restrict_tools("find")
    )
    assert not is_accepted_by_grammar(family_name, SAMPLE_CALLS[family_name], **restrict_tools("ping"))


@pytest.mark.parametrize("family_name", SAMPLE_CALLS)
def test_grammar_accepts_tool_calls_when_response_format_is_set(family_name):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": schema}}}
    assert is_accepted_by_grammar(
        family_name, format_reasoning(family_name) + format_content(family_name, '{"ok": true}'), **fields
    )
    assert is_accepted_by_grammar(family_name, SAMPLE_CALLS[family_name], **fields)
    assert not is_accepted_by_grammar(family_name, format_content(family_name, "Text."), **fields)


NESTED_SCHEMA_TOOL = make_function_tool(
    "find",
    {
        "kind": {"enum": ["oak", "elm"]},
        "note": {"type": ["string", "null"], "minLength": 1, "maxLength": 30},
        "place": {"$ref": "#/$defs/place"},
        "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
    },
    ["kind", "place"],
    **{"$defs": {"place": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}}},
)


@pytest.mark.parametrize("family_name", SAMPLE_CALLS)
def test_grammar_enforces_schema_and_parser_reads_calls_when_tool_choice_is_required(family_name):
    family = FAMILIES[family_name]
    pipeline = load_family_pipeline(family_name)

    def format_calls(*calls):
        call_id = "7" if family.id_style == "counted" else "a1B2c3D4e"
        return serialize_calls(
            family, [("find", call_id, serialize_arguments(family, arguments)) for arguments in calls]
        )

    all_arguments = {"kind": "elm", "note": "a <b> c", "place": {"x": 1.5}, "tags": ["a", "b"]}
    valid_calls = [all_arguments, {"kind": "oak", "note": None, "place": {"x": 2}}]
    if family.single_call_only:
        valid_calls = valid_calls[:1]
    fields = {"tools": [NESTED_SCHEMA_TOOL], "tool_choice": "required"}
    assert is_accepted_by_grammar(family_name, format_calls(*valid_calls), **fields)
    choice = pipeline.parse_output([pipeline.model.encode(format_calls(*valid_calls))], **fields)
    assert parse_choice_calls(choice) == [("find", arguments) for arguments in valid_calls]
    for invalid_arguments in (
        {"kind": "ash"},
        {"note": "long " * 8},
        {"place": {"x": "far"}},
        {"tags": ["a", "b", "c"]},
    ):
        assert not is_accepted_by_grammar(family_name, format_calls(all_arguments | invalid_arguments), **fields), (
            invalid_arguments
        )
    assert not is_accepted_by_grammar(family_name, format_calls({"kind": "oak"}), **fields)
