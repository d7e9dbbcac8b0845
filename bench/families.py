"""Measures each model family's CPU time for building prompts and parsing a tool call, at two input sizes."""

import time
from functools import partial

from tests.support.family_samples import SAMPLE_CALLS, load_family_pipeline, read_documented_families
from tests.support.messages import DEFAULT_MESSAGES, make_function_tool
from tests.support.pipeline import load_template_pipeline

FIND_TOOL = make_function_tool("find", {"q": {"type": "string"}, "n": {"type": "integer"}})


def make_tool_loop_task(pipeline, message_count: int):
    messages = [*DEFAULT_MESSAGES]
    for index in range(message_count // 2):
        call = {"id": f"call{index:05}", "type": "function", "function": {"name": "find", "arguments": '{"q": "oak"}'}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "A tree."},
        ]
    return partial(pipeline.preprocess, messages, tools=[FIND_TOOL])


def make_many_tools_task(pipeline, count: int):
    tools = [
        make_function_tool(f"find_{count}_{index}", FIND_TOOL["function"]["parameters"]["properties"])
        for index in range(count)
    ]
    return partial(pipeline.preprocess, DEFAULT_MESSAGES, tools=tools, tool_choice="required")


def make_long_call_task(name: str, token_count: int):
    """Return a task that parses a call with an argument of `token_count` tokens, one token per chunk."""
    pipeline = load_family_pipeline(name)
    prefix_ids, suffix_ids = (pipeline.model.encode(part) for part in SAMPLE_CALLS[name].split("oak"))
    argument_ids = pipeline.model.encode(" if a < b: c = [d, 'é'] + {e}") * 10_000
    return partial(
        pipeline.parse_output,
        [[token_id] for token_id in (*prefix_ids, *argument_ids[:token_count], *suffix_ids)],
        tools=[FIND_TOOL],
    )


def measure_scaling(make_task, large_size: int) -> str:
    """Return a table cell with the CPU milliseconds of the tasks for a tenth of `large_size` and for all of it."""
    durations_ms = []
    for task in map(make_task, (large_size // 10, large_size)):
        start_time = time.process_time()
        task()
        durations_ms.append(f"{1000 * (time.process_time() - start_time):.0f}")
    return " → ".join(durations_ms)


def main() -> None:
    template_families = read_documented_families()
    print(
        "| Family | Template | 500 → 5,000 messages | 50 → 500 tools | 10,000 → 100,000 tokens |\n|---|---|---|---|---|"
    )
    for family in SAMPLE_CALLS:
        name = max(
            (name for name, template_family in template_families.items() if template_family == family), default=None
        )
        pipeline = load_template_pipeline(name) if name else load_family_pipeline(family)
        cells = [
            measure_scaling(partial(make_tool_loop_task, pipeline), 5000),
            measure_scaling(partial(make_many_tools_task, pipeline), 500),
        ]
        cells.append(measure_scaling(partial(make_long_call_task, family), 100_000))
        print(f"| `{family}` | {f'`{name}`' if name else 'built-in'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
