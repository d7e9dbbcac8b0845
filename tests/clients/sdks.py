"""The SDK examples of docs/clients.md, and variants of them, complete their tool loops."""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

from tests.clients.harness import (
    TEMPLATES,
    ToolCallingEngine,
    assert_prompts_prefix_chained,
    enter_network_namespace,
    read_docs_example,
    run_check,
    run_client,
    run_stack,
)
from tests.support.model_output import format_xml_call
from tests.support.recorded_request import RecordedRequest

AGENTS_SDK_HEADING = "OpenAI Agents SDK"
TOOL_RUNNER_HEADING = "Anthropic's tool runner"
AI_SDK_HEADING = "Vercel AI SDK"
# (example heading, variant name, source replacements)
VARIANTS = [
    (AGENTS_SDK_HEADING, "unmodified", {}),
    (
        AGENTS_SDK_HEADING,
        "local session",
        {"OpenAIConversationsSession()": "__import__('agents').SQLiteSession('one')"},
    ),
    (TOOL_RUNNER_HEADING, "unmodified", {}),
    (TOOL_RUNNER_HEADING, "streamed", {"max_tokens=": "stream=True, max_tokens="}),
    (AI_SDK_HEADING, "unmodified", {}),
    (AI_SDK_HEADING, "streamed", {"generateText": "streamText"}),
    (AI_SDK_HEADING, "unstored", {"stopWhen": "providerOptions: { openai: { store: false } }, stopWhen"}),
    (AI_SDK_HEADING, "chat", {'("coder")': '.chat("coder")'}),
    (AI_SDK_HEADING, "messages", {"createOpenAI": "createAnthropic", "sdk/openai": "sdk/anthropic"}),
]


def generate_output(request: RecordedRequest) -> str:
    last_turn = request.prompt.rpartition("<|im_start|>user")[2]
    if result := re.search(r"Sunny in \w+", last_turn):
        return json.dumps({"weather": result[0]})
    preamble = "" if request.sampling.WhichOneof("constraint") else "I will look.\n\n"
    return preamble + format_xml_call("get_weather", city=re.findall(r"in (\w+)\?", last_turn)[-1])


def check_tool_loop(
    heading: str, replacements: dict[str, str], options: argparse.Namespace, url: str, engine: ToolCallingEngine
):
    source = read_docs_example(heading, "js" if heading == AI_SDK_HEADING else "python", url)
    for old_text, new_text in replacements.items():
        assert old_text in source, f"The example no longer has {old_text}"
        source = source.replace(old_text, new_text)
    with tempfile.TemporaryDirectory() as directory_name:
        home = Path(directory_name)
        (home / "node_modules").symlink_to(options.node_modules.absolute())
        script = home / ("example.mjs" if heading == AI_SDK_HEADING else "example.py")
        script.write_text(source)
        result = run_client(["node" if heading == AI_SDK_HEADING else options.python.absolute(), script], home)
    cities = ["Oslo", "Rome"] if heading == AGENTS_SDK_HEADING else ["Oslo"]
    assert result.returncode == 0 and len(engine.requests) == 2 * len(cities), result.stdout
    for city in cities:
        assert f"Sunny in {city}" in result.stdout and f"Sunny in {city}" in engine.last_request.prompt, result.stdout
    assert_prompts_prefix_chained(engine.requests[-2:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python", type=Path, required=True, help="a Python interpreter with openai-agents and anthropic"
    )
    parser.add_argument(
        "--node-modules", type=Path, required=True, help="a directory with ai, its two providers and zod"
    )
    parser.add_argument("--template", action="append", choices=TEMPLATES)
    options = parser.parse_args()
    enter_network_namespace()
    results = []
    for template in options.template or TEMPLATES:
        with run_stack(template) as (stack, engine):
            engine.generate_output = generate_output
            for heading, variant, replacements in VARIANTS:
                engine.reset()
                title = f"{template}: {heading}, {variant}"
                has_passed = run_check(
                    title,
                    check_tool_loop,
                    heading=heading,
                    replacements=replacements,
                    options=options,
                    url=stack.url,
                    engine=engine,
                )
                results.append(has_passed)
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
