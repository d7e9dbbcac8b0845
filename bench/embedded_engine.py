"""Measures the embedded engine through the Responses API: startup, prefill, prefix cache reuse and decoding.

Usage: python -m bench.embedded_engine [OPTIONS OF `tokenbus up`]
"""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import openai

from tests.support.stack import Stack

ROUND_COUNT = 3
PROMPT_SENTENCE_COUNT = 121  # About 1,000 tokens.


class TurnTiming(NamedTuple):
    response: Any
    first_token_s: float
    tokens_per_s: float


def measure_turn(client: openai.OpenAI, **request: Any) -> TurnTiming:
    start_time = time.perf_counter()
    token_times = []
    for event in client.responses.create(stream=True, temperature=0, max_output_tokens=48, **request):
        if event.type == "response.output_text.delta":
            token_times.append(time.perf_counter())
    decode_s = time.perf_counter() - token_times[0]
    return TurnTiming(event.response, token_times[0] - start_time, (event.response.usage.output_tokens - 1) / decode_s)


def make_prompt(seed: int) -> str:
    rng = random.Random(seed)
    sentences = [f"Shelf {rng.randrange(999)} holds {rng.randrange(99)} books." for _ in range(PROMPT_SENTENCE_COUNT)]
    return " ".join([*sentences, "Describe this library."])


def main() -> None:
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory, Stack(Path(directory), options=tuple(sys.argv[1:])) as stack:
        print(f"ready after {time.perf_counter() - start_time:.1f} s")
        (model,) = stack.list_models()
        ratios = []
        for seed in range(ROUND_COUNT):
            first = measure_turn(stack.client, model=model, input=make_prompt(seed))
            second = measure_turn(stack.client, model=model, input="Say more.", previous_response_id=first.response.id)
            ratios.append(second.first_token_s / first.first_token_s)
            for name, turn in (("first", first), ("second", second)):
                usage = turn.response.usage
                print(
                    f"{name} turn: {usage.input_tokens} prompt tokens ({usage.input_tokens_details.cached_tokens} "
                    f"cached), first token after {turn.first_token_s:.2f} s, then {turn.tokens_per_s:.0f} tokens/s"
                )
        print(f"median ratio of second to first turn: {statistics.median(ratios):.3f}")
        print(f"engine memory: {stack.find_process('engine').memory_info().rss / 2**20:.0f} MB")


if __name__ == "__main__":
    main()
