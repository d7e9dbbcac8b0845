"""Detokenization, reasoning parsing and stop strings in every API variant."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api_variants import STREAMING_VARIANTS
from tests.support.script import Latch, RepeatForever

FOUR_BYTE_CHARACTERS = "🦉🦉🦉".encode()


def test_prompt_equals_rendered_template(send_prompt, engine, model):
    send_prompt("How far is the moon?")
    (request,) = engine.requests
    assert request.prompt_ids == model.encode(
        "<|im_start|>user\nHow far is the moon?<|im_end|>\n<|im_start|>assistant\n"
    )


def test_content_equals_engine_text_without_eos_token(send_prompt, engine):
    engine.set_response('Łódź is "far",\n\tand 橋 \\ is near.')
    response = send_prompt()
    assert (response.content, response.reasoning, response.finish_reason) == (
        'Łódź is "far",\n\tand 橋 \\ is near.',
        "",
        "stop",
    )


def test_usage_counts_each_token_once(send_prompt, engine, model):
    engine.set_response(["One two", " three four five"])
    engine.cached_tokens = 4
    response = send_prompt()
    assert response.prompt_tokens == len(engine.last_request.prompt_ids)
    assert response.completion_tokens == len(model.encode("One two three four five<|im_end|>")) == 6
    assert response.cached_tokens == 4


def test_empty_output_finishes_with_stop(send_prompt, engine):
    engine.set_response("")
    response = send_prompt()
    assert (response.content, response.finish_reason, response.completion_tokens) == ("", "stop", 1)


def test_content_is_truncated_at_output_limit(send_prompt, engine):
    engine.set_response("One two three four five")
    response = send_prompt(output_limit=3)
    assert (response.content, response.finish_reason, response.completion_tokens) == ("One two three", "length", 3)


@pytest.mark.parametrize("api_variant", STREAMING_VARIANTS, ids=str)
def test_content_is_streamed_before_generation_ends(api_variant, client, engine):
    latch = Latch()
    engine.set_response(["first half", latch, " second half"])
    text = ""
    for event in api_variant.send_request(client, engine.name):
        text += api_variant.get_content_delta(event)
        if text == "first half":
            latch.release()
    assert text == "first half second half"


def test_engine_streams_only_when_client_streams(send_prompt, api_variant, engine):
    send_prompt()
    assert engine.last_request.message.stream == api_variant.stream


def test_concurrent_requests_receive_their_own_output(send_prompt, engine):
    latch = Latch()
    numbers = range(16)
    for number in numbers:
        engine.set_response([f"Answer {number}", latch, f" and again {number}"], prompt_contains=f"[{number}]")
    with ThreadPoolExecutor(len(numbers)) as pool:
        responses = pool.map(send_prompt, [f"Question [{number}]" for number in numbers])
        engine.wait_until_running(len(numbers))
        latch.release()
        assert [response.content for response in responses] == [
            f"Answer {number} and again {number}" for number in numbers
        ]


def test_reasoning_is_split_from_content(send_prompt, engine):
    engine.set_response("<think>\nLet me count.\n</think>\n\nSeven.")
    response = send_prompt()
    assert (response.reasoning, response.content) == ("Let me count.", "Seven.")


def test_truncated_reasoning_is_not_returned_as_content(send_prompt, engine):
    engine.set_response("<think>Let me count the ways</think>Seven.")
    response = send_prompt(output_limit=4)
    assert (response.reasoning, response.content, response.finish_reason) == ("Let me count", "", "length")


@pytest.mark.parametrize(
    ("stop", "chunks", "content"),
    [
        (["###"], ["a#", "#"], "a##"),
        (["###"], ["a#", "##b"], "a"),
        (["###"], ["a#", "#b#"], "a##b#"),
        (["A-VERY-LONG-STOP-WORD"], ["Try A-VERY"], "Try A-VERY"),
        (["three", "two"], ["one two three"], "one "),
        (["one"], ["one two"], ""),
        ("HALT", ["go HA", "LT on"], "go "),
    ],
)
def test_content_ends_before_first_complete_stop_string(send_prompt, engine, stop, chunks, content):
    engine.set_response(chunks)
    response = send_prompt(stop=stop)
    assert (response.content, response.finish_reason) == (content, "stop")


def test_partial_stop_match_is_parsed_at_end_of_output(send_prompt, engine):
    engine.set_response("<think>ok</think>A-VERY")
    response = send_prompt(stop=["A-VERY-LONG-STOP-WORD"])
    assert (response.reasoning, response.content) == ("ok", "A-VERY")


def test_partial_stop_match_is_flushed_at_output_limit(send_prompt, engine, model):
    engine.set_response([model.encode_bytes(b"a###")])
    response = send_prompt(stop=["###"], output_limit=3)
    assert (response.content, response.finish_reason) == ("a##", "length")


def test_stop_string_applies_only_to_content_and_aborts_engine_request(send_prompt, engine):
    engine.set_response(["<think>finish with END</think>Blue END more", RepeatForever()])
    response = send_prompt(stop=["END"])
    assert (response.reasoning, response.content, response.finish_reason) == ("finish with END", "Blue ", "stop")
    assert not engine.last_request.sampling.stop
    engine.wait_until_idle()


def test_detokenizer_joins_characters_split_across_chunks(send_prompt, engine, model):
    token_ids = model.encode_bytes(FOUR_BYTE_CHARACTERS)
    single_token_chunks = [[token_id] for token_id in token_ids]
    two_chunk_splits = [[token_ids[:index], token_ids[index:]] for index in range(1, len(token_ids))]
    for chunks in [single_token_chunks, *two_chunk_splits]:
        engine.set_response(chunks)
        assert send_prompt().content == "🦉🦉🦉"


@pytest.mark.parametrize("api_variant", STREAMING_VARIANTS, ids=str)
def test_stream_buffers_incomplete_utf8_character(api_variant, client, engine, model):
    latch = Latch()
    engine.set_response(
        [model.encode_bytes(FOUR_BYTE_CHARACTERS[:6]), latch, model.encode_bytes(FOUR_BYTE_CHARACTERS[6:])]
    )
    text = ""
    for event in api_variant.send_request(client, engine.name):
        text += api_variant.get_content_delta(event)
        if text:
            latch.release()
    assert text == "🦉🦉🦉"


def test_truncated_character_becomes_one_replacement_character(send_prompt, engine, model):
    engine.set_response([[token_id] for token_id in model.encode_bytes(FOUR_BYTE_CHARACTERS)])
    response = send_prompt(output_limit=10)
    assert (response.content, response.finish_reason) == ("🦉🦉\ufffd", "length")
