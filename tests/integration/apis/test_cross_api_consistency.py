"""Chat Completions, Responses and Messages return the same result for one model output, streaming or not."""

import itertools
import json
import random
from typing import NamedTuple

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

from tests.support.api_variants import CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH
from tests.support.messages import ADAPTIVE_THINKING, ANTHROPIC_FIND_TOOL, FIND_TOOL, USER_MESSAGES
from tests.support.model_output import format_find_call
from tests.support.response_parsing import (
    parse_arguments,
    parse_message,
    parse_response,
    parse_response_events,
    parse_sse_payloads,
    parse_strict_json,
)

TEXT_FRAGMENTS = [
    "oak",
    " elm",
    "Łódź",
    "橋",
    "🦉",
    '"',
    "\\",
    "\n",
    "\n\n",
    " ",
    "{",
    "}",
    "<",
    "</",
    "data: ",
    "\u2028",
]


class NormalizedResult(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, dict]]
    token_counts: tuple[int, int, int]  # Prompt, cached and output tokens.


def make_random_output(rng):
    def make_text():
        return "".join(rng.choices(TEXT_FRAGMENTS, k=rng.randint(1, 8)))

    reasoning = rng.choice(["", f"<think>{make_text()}</think>"])
    content = rng.choice(["", make_text(), make_text()])
    calls = [
        format_find_call(json.dumps({"q": make_text()}, ensure_ascii=rng.random() < 0.5))
        for _ in range(rng.randint(0, 2))
    ]
    return reasoning + content + "\n".join(calls)


def split_randomly(rng, token_ids):
    boundaries = [0, *(index for index in range(1, len(token_ids)) if rng.random() < 0.3), len(token_ids)]
    return [token_ids[start:end] for start, end in itertools.pairwise(boundaries) if start < end]


def normalize_chat_completion(http_response, stream):
    if stream:
        state = ChatCompletionStreamState()
        for data in parse_sse_payloads(http_response):
            state.handle_chunk(ChatCompletionChunk.model_validate_json(data, strict=True))
        completion = state.current_completion_snapshot
    else:
        completion = parse_strict_json(ChatCompletion, http_response)
    message = completion.choices[0].message
    usage = completion.usage
    calls = [(call.function.name, parse_arguments(call.function.arguments)) for call in message.tool_calls or ()]
    counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
    reasoning = getattr(message, "reasoning_content", "")
    return NormalizedResult(reasoning=reasoning, content=message.content or "", calls=calls, token_counts=counts)


def normalize_response(response):
    reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
    calls = [(item.name, parse_arguments(item.arguments)) for item in response.output if item.type == "function_call"]
    usage = response.usage
    counts = usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
    return NormalizedResult(reasoning=reasoning, content=response.output_text, calls=calls, token_counts=counts)


def normalize_message(message):
    reasoning = "".join(block.thinking for block in message.content if block.type == "thinking")
    text = "".join(block.text for block in message.content if block.type == "text")
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    usage = message.usage
    cached_tokens = message.usage.cache_read_input_tokens
    counts = usage.input_tokens + cached_tokens, cached_tokens, usage.output_tokens
    return NormalizedResult(reasoning=reasoning, content=text, calls=calls, token_counts=counts)


def assert_events_match_response(events):
    response = events[-1].response
    assert {event.response.id for event in events if hasattr(event, "response")} == {response.id}
    assert len({item.id for item in response.output}) == len(response.output)
    for index, item in enumerate(response.output):
        added_event, *content_events, done_event = [
            event for event in events if getattr(event, "output_index", None) == index
        ]
        assert {added_event.item.id, *(event.item_id for event in content_events)} == {item.id}
        assert done_event.item == item
        assert getattr(added_event.item, "call_id", None) == getattr(item, "call_id", None)
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(getattr(event, "delta", "") for event in content_events) == text


@pytest.mark.parametrize("seed", range(30))
def test_all_apis_and_stored_response_agree_on_random_output(post, stack, engine, model, seed):
    rng = random.Random(seed)
    token_ids = model.encode(make_random_output(rng))
    max_tokens = rng.choice([1000, 1000, rng.randint(1, len(token_ids) + 1)])
    engine.cached_tokens = rng.randint(0, 16)
    results = []
    for stream in False, True:
        engine.set_response(split_randomly(rng, token_ids))
        fields = {"stream": stream, "messages": USER_MESSAGES, "max_tokens": max_tokens}
        http_response = post(CHAT_PATH, **fields, tools=[FIND_TOOL], stream_options={"include_usage": True})
        results.append(normalize_chat_completion(http_response, stream))
        http_response = post(MESSAGES_PATH, **fields, tools=[ANTHROPIC_FIND_TOOL], thinking=ADAPTIVE_THINKING)
        results.append(normalize_message(parse_message(http_response)))
        http_response = post(
            RESPONSES_PATH, stream=stream, input=USER_MESSAGES, max_output_tokens=max_tokens, tools=[FIND_TOOL]
        )
        response = parse_response(http_response)
        results.append(normalize_response(response))
        assert parse_strict_json(Response, stack.http.get(f"{RESPONSES_PATH}/{response.id}")) == response
    assert_events_match_response(parse_response_events(http_response))
    chat_result, message_result, _, _, streamed_message_result, _ = results
    assert chat_result == results[2] == results[3] == results[5]
    # Truncated arguments parse as {}. Messages omits such a call, unless a stream has already started its block.
    assert message_result == chat_result._replace(calls=[call for call in chat_result.calls if call[1]])
    assert streamed_message_result in (chat_result, message_result)
    assert results[0].token_counts == (
        len(engine.last_request.prompt_ids),
        engine.cached_tokens,
        len(engine.last_request.output_ids),
    )
