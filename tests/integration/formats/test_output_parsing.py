"""Model output is parsed into the same assistant turn on every API variant."""

import pytest

from tests.support.api_variants import STREAMING_VARIANTS
from tests.support.messages import DEFAULT_MESSAGES, make_tool_call_message, make_tool_result_message
from tests.support.model_output import format_hermes_call, format_xml_call
from tests.support.parser_cases import FIND_OAK_CALL, PARSER_CASES
from tests.support.script import Finish, Latch
from tests.support.turns import get_tool_calls, parse_turn, send_turn


@pytest.mark.parametrize("case_name", PARSER_CASES)
def test_parser_returns_same_turn_for_single_chunk_and_per_token_chunks(case_name, turn, engines):
    case = PARSER_CASES[case_name]
    engine = engines[case.template]
    token_ids = engine.model.encode(case.output)
    for chunks in ([token_ids], [[token] for token in token_ids]):
        engine.set_response([*chunks, Finish("length")] if case.is_truncated else chunks)
        assert turn(engine, **case.fields) == case.expected_turn


@pytest.mark.parametrize("api_variant", STREAMING_VARIANTS, ids=str)
@pytest.mark.parametrize(
    ("template_name", "output"),
    [
        ("qwen3", format_hermes_call("save", '{"text":"one| two"}')),
        ("qwen3_coder", format_xml_call("save", text="one| two")),
    ],
)
def test_tool_arguments_stream_before_generation_ends(api_variant, client, engines, template_name, output):
    latch = Latch()
    output_prefix, output_suffix = output.split("|")
    engines[template_name].set_response([output_prefix, latch, output_suffix])
    stream = send_turn(api_variant, client, engines[template_name])
    events = []
    while [call[1:] for call in get_tool_calls(api_variant, events)] != [("save", '{"text":"one')]:
        events.append(next(stream))
    latch.release()
    assert parse_turn(api_variant, [*events, *stream]).calls == [("save", '{"text":"one two"}')]


def test_markers_are_text_when_generated_as_ordinary_tokens(turn, engine):
    text = f"<think>hm</think>{format_hermes_call(*FIND_OAK_CALL)}<|im_end|>."
    engine.set_response([engine.model.encode_bytes(text.encode())])
    assert turn(engine) == ("", text, [], "stop")


def test_tool_call_with_invalid_arguments_is_accepted_as_input(turn, engines):
    turn(
        engines["gptoss"],
        [*DEFAULT_MESSAGES, make_tool_call_message("a", "find", "birch trees"), make_tool_result_message("a", "None.")],
    )
    assert "<|message|>birch trees<|call|>" in engines["gptoss"].last_request.prompt


def test_harmony_stops_on_call_and_return_tokens(turn, engines):
    engine = engines["gptoss"]
    engine.set_response("<|channel|>final<|message|>Ready.<|return|> And more.")
    assert turn(engine).content == "Ready."
    assert set(engine.last_request.sampling.stop_token_ids) == set(engine.model.encode("<|call|><|return|>"))
