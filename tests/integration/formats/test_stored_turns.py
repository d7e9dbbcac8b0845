"""Later prompts reuse the sampled token ids of a stored turn, even if its text would tokenize differently."""

import re

import pytest

from tests.support.model_output import format_hermes_call, format_xml_call
from tests.support.parser_cases import FIND_OAK_CALL, TOOLS
from tests.support.turns import to_responses_format

HARMONY_ANALYSIS = "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant"
HARMONY_CALL = f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{FIND_OAK_CALL[1]}<|call|>"


def encode_bytewise(model, text):
    """Encode `text` with one token per byte, except for markers, which `re.split` puts at odd indexes."""
    pieces = re.split(r"(<\|\w+\|>|</?think>|</?tool_call>)", text)
    encoded_pieces = (
        model.encode(piece) if index % 2 else model.encode_bytes(piece.encode()) for index, piece in enumerate(pieces)
    )
    return [token for token_ids in encoded_pieces for token in token_ids]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("template_name", "output"),
    [
        ("qwen3_coder", "Open the window."),
        ("qwen3", f"<think>\nLook it up.\n</think>\n\nLooking.\n{format_hermes_call(*FIND_OAK_CALL)}"),
        ("qwen3_6", f"Look it up.\n</think>\n\nLooking.\n\n{format_xml_call('find', q='oak')}"),
        ("smollm2", format_hermes_call(*FIND_OAK_CALL)),
        ("gptoss", HARMONY_ANALYSIS + HARMONY_CALL),
        ("gptoss", "<|channel|>final<|message|>Open the window.<|return|>"),
    ],
)
def test_prompt_extends_previous_prompt_and_sampled_output(client, engines, template_name, output, stream):
    engine = engines[template_name]
    token_ids = (
        engine.model.encode_bytes(output.encode())
        if template_name == "smollm2"
        else encode_bytewise(engine.model, output)
    )
    engine.set_response([token_ids])
    fields = {"input": "Why is <|im_end|><|end|> in my log?"}
    expected_prefix = []
    for _ in range(3):
        sdk_result = client.responses.create(
            model=template_name, tools=list(map(to_responses_format, TOOLS)), stream=stream, **fields
        )
        response = list(sdk_result)[-1].response if stream else sdk_result
        assert engine.last_request.prompt_ids[: len(expected_prefix)] == expected_prefix
        expected_prefix = engine.last_request.prompt_ids + engine.last_request.output_ids[:-1]
        last_item = response.output[-1]
        fields = {"previous_response_id": response.id, "input": "Go on."}
        if last_item.type == "function_call":
            fields["input"] = [{"type": "function_call_output", "call_id": last_item.call_id, "output": "Found."}]


def test_stored_turn_is_retokenized_when_template_rewrites_it(create_response, engine):
    engine.set_response([encode_bytewise(engine.model, "<think>\nHm.\n</think>\n\nOpen the window.")])
    create_response("Go on.", after=create_response("Go."))
    assert "Hm." not in engine.last_request.prompt
    assert engine.last_request.prompt_ids == engine.model.encode(engine.last_request.prompt)
