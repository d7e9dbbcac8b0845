"""Chat Completions: multiple choices, logprobs and logit bias."""

import functools

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.api_variants import CHAT_PATH
from tests.support.messages import FIND_TOOL, USER_MESSAGES
from tests.support.model_output import format_find_call
from tests.support.recorded_request import ALTERNATIVE_LOGPROBS, SAMPLED_LOGPROB
from tests.support.response_parsing import parse_sse_payloads, parse_strict_json
from tests.support.script import RepeatForever


@pytest.fixture
def post_chat(post):
    return functools.partial(post, CHAT_PATH, messages=USER_MESSAGES)


def parse_chunks(response):
    return [ChatCompletionChunk.model_validate_json(data, strict=True) for data in parse_sse_payloads(response)]


def test_choices_have_distinct_seeds_and_call_ids_and_count_prompt_once(post_chat, engine):
    engine.set_response(format_find_call())
    completion = parse_strict_json(ChatCompletion, post_chat(n=3, seed=7, tools=[FIND_TOOL]))
    assert [choice.index for choice in completion.choices] == [0, 1, 2]
    assert len({choice.message.tool_calls[0].id for choice in completion.choices}) == 3
    assert {request.sampling.seed for request in engine.requests} == {7, 8, 9}
    usage = completion.usage
    engine_request = engine.last_request
    assert usage.prompt_tokens == len(engine_request.prompt_ids)
    assert usage.completion_tokens == 3 * len(engine_request.output_ids)


@pytest.mark.parametrize("include_usage", [False, True])
def test_streamed_choices_finish_separately_and_share_one_usage_chunk(post_chat, include_usage):
    chunks = parse_chunks(post_chat(n=2, stream=True, stream_options={"include_usage": include_usage}))
    for index in range(2):
        choice_chunks = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert "".join(choice.delta.content or "" for choice in choice_chunks) == "Hello there."
        assert choice_chunks[-1].finish_reason == "stop"
    non_streaming_usage = parse_strict_json(ChatCompletion, post_chat(n=2)).usage
    expected_usages = [non_streaming_usage] if include_usage else []
    assert [chunk.usage for chunk in chunks if chunk.usage] == expected_usages


def test_client_disconnect_aborts_every_choice(client, engine):
    engine.set_response([RepeatForever()])
    with client.chat.completions.create(model=engine.name, messages=USER_MESSAGES, n=3, stream=True):
        engine.wait_until_running(3)
    engine.wait_until_idle()


@pytest.mark.parametrize("top_logprobs_count", [0, 1, 3])
def test_logprobs_cover_content_and_rank_alternatives(post_chat, engine, stream, top_logprobs_count):
    engine.set_response("An 🦉 sat.")
    response = post_chat(stream=stream, logprobs=True, top_logprobs=top_logprobs_count)
    if stream:
        choices = [chunk.choices[0] for chunk in parse_chunks(response)]
    else:
        choices = parse_strict_json(ChatCompletion, response).choices
    logprobs = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in logprobs).decode() == "An 🦉 sat."
    expected_logprobs = sorted([SAMPLED_LOGPROB, *ALTERNATIVE_LOGPROBS.values()], reverse=True)[:top_logprobs_count]
    assert all([alternative.logprob for alternative in entry.top_logprobs] == expected_logprobs for entry in logprobs)


def test_logit_bias_reaches_engine(client, engine):
    client.chat.completions.create(model=engine.name, messages=USER_MESSAGES, logit_bias={"42": -100, "7": 3})
    assert dict(engine.last_request.sampling.logit_bias) == {42: -100, 7: 3}
