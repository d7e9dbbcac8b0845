"""Messages and stored values that exceed the broker's `max_payload` of 1 MiB."""

import pytest

from tests.support.api_variants import RESPONSES_PATH, ApiVariant

LARGE_TEXT_LENGTH = 1_500_000


def get_final_response(api_variant, sdk_result):
    return list(sdk_result)[-1].response if api_variant.stream else sdk_result


def test_large_prompt_reaches_engine_intact(send_prompt, engine, model):
    text = model.make_filler_text(LARGE_TEXT_LENGTH)
    assert send_prompt(text).content == "Hello there."
    assert engine.last_request.prompt == f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def test_prompt_reaches_engine_intact_when_token_ids_exceed_max_payload(create_response, engine):
    text = "0123456789" * 60_000
    assert create_response(text).usage.input_tokens == len(engine.last_request.prompt_ids) > 600_000
    assert text in engine.last_request.prompt


def test_large_output_reaches_client_intact(send_prompt, engine, model):
    text = model.make_filler_text(LARGE_TEXT_LENGTH)
    engine.set_response([text])
    assert send_prompt().content == text


def test_large_output_is_stored_and_included_in_next_prompt(create_response, client, engine, model):
    text = model.make_filler_text(LARGE_TEXT_LENGTH)
    engine.set_response([text])
    response = create_response("first question")
    assert client.responses.retrieve(response.id).output_text == text
    engine.set_response("Done.")
    create_response("second question", after=response)
    assert engine.last_request.prompt.count(text) == 1


@pytest.mark.parametrize("api_variant", [ApiVariant(RESPONSES_PATH, stream) for stream in (False, True)], ids=str)
def test_large_instructions_are_rendered_echoed_and_stored(api_variant, client, engine, model):
    instructions = model.make_filler_text(LARGE_TEXT_LENGTH, seed=api_variant.stream)
    response = get_final_response(api_variant, api_variant.send_request(client, engine.name, instructions=instructions))
    assert engine.last_request.prompt.startswith(f"<|im_start|>system\n{instructions}<|im_end|>")
    assert response.instructions == instructions
    assert client.responses.retrieve(response.id) == response


def test_broker_connection_survives_payloads_near_max_payload(create_response, client, engine, model):
    text = model.make_filler_text(2**20)
    for trimmed_length in range(0, 1200, 100):
        response = create_response(text[trimmed_length:])
        assert client.responses.retrieve(response.id) == response
    assert len(engine.requests) == 12
