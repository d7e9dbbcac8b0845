"""Codex CLI and Claude Code edit a file and recover from a context overflow. See docs/clients.md."""

import argparse
import math
import re
import sys
import tempfile
from pathlib import Path

from tests.clients.harness import (
    CONTEXT_LENGTH,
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
from tests.support.stack import Stack
from tokenbus.apis.responses.codex_overflow import OVERFLOW_NOTICE

FINAL_OUTPUT = "The work is finished."
SUMMARY_OUTPUT = "So far I have printed some long numbers."
# Each digit is one token, but clients estimate four characters per token, so they underestimate the prompt length.
MAX_RESULT_DIGITS = 28_000  # Clients truncate a longer tool result.
OVERFLOW_TOKENS = 500  # By how much an overflowing prompt exceeds CONTEXT_LENGTH.


class Client:
    heading: str
    summary_keyword: str  # A substring of the client's summarization prompt.

    def __init__(self, program: Path, home: Path, url: str) -> None:
        self.program = program
        self.home = home
        self.url = url
        self.env = dict(re.findall(r"export (\w+)=(\S+)", read_docs_example(self.heading, "sh", url)))
        self.file = home / "project" / "greeting.txt"
        self.file.parent.mkdir()
        self.file.write_text("Helo\n")

    def _run_program(self, *arguments: str) -> str:
        return run_client([self.program, *arguments], self.home, self.env).stdout


class Codex(Client):
    heading = "Codex CLI"
    summary_keyword = "compaction"
    extra_config = ""
    expected_third_result = '"goal"'

    def send_prompt(self, text: str) -> str:
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex" / "config.toml").write_text(
            read_docs_example(self.heading, "toml", self.url) + self.extra_config
        )
        options = ["--skip-git-repo-check", "--sandbox", "workspace-write"]
        return self._run_program("exec", *options, text)

    def format_shell_call(self, command: str) -> str:
        return format_xml_call("exec_command", cmd=command)

    def build_edit_calls(self) -> list[str]:
        patch = "*** Begin Patch\n*** Update File: greeting.txt\n@@\n-Helo\n+Hello\n*** End Patch"
        return [
            self.format_shell_call("cat greeting.txt"),
            format_xml_call("apply_patch", input=patch),
            format_xml_call("goals__get_goal"),
        ]


class CodexOverWebSocket(Codex):
    extra_config = "supports_websockets = true\n"


class Claude(Client):
    heading = "Claude Code"
    summary_keyword = "summary"
    expected_third_result = '"name":"NotebookEdit"'

    def send_prompt(self, text: str) -> str:
        return self._run_program("-p", text, "--allowedTools", "Read,Edit,Bash")

    def format_shell_call(self, command: str) -> str:
        return format_xml_call("Bash", command=command)

    def build_edit_calls(self) -> list[str]:
        edit_call = format_xml_call("Edit", file_path=str(self.file), old_string="Helo", new_string="Hello")
        return [
            format_xml_call("Read", file_path=str(self.file)),
            edit_call,
            format_xml_call("ToolSearch", query="select:NotebookEdit"),
        ]


class ClaudeWithDefaultModel(Claude):
    def send_prompt(self, text: str) -> str:
        del self.env["ANTHROPIC_MODEL"]
        return super().send_prompt(text)


def check_file_edit(client: Codex | Claude, stack: Stack, engine: ToolCallingEngine) -> None:
    first_call, *other_calls = client.build_edit_calls()
    model_outputs = [
        f"I will look first.\n\n{first_call}",
        *other_calls,
        client.format_shell_call("cat greeting.txt"),
        FINAL_OUTPUT,
    ]
    engine.generate_output = lambda _: model_outputs[min(len(engine.requests), len(model_outputs) - 1)]
    output = client.send_prompt("Fix the spelling in greeting.txt.")
    assert FINAL_OUTPUT in output and len(engine.requests) == len(model_outputs), output
    assert client.file.read_text() == "Hello\n", output
    *_, third_result, last_result = engine.last_request.prompt.split("<tool_response>")
    assert client.expected_third_result in third_result and "Hello" in last_result, third_result + last_result
    assert_prompts_prefix_chained(engine.requests)


def check_compaction_before_overflow(client: Codex | Claude, stack: Stack, engine: ToolCallingEngine) -> None:
    initial_overflow_count = count_overflows(stack)
    set_long_output_tool_calls(client, engine, [CONTEXT_LENGTH // 2, CONTEXT_LENGTH * 4 // 5, CONTEXT_LENGTH * 5 // 6])
    assert_summarized(client.send_prompt("Print some long numbers."), engine)
    assert count_overflows(stack) == initial_overflow_count, "A prompt overflowed."


def check_early_overflow_recovery(client: Codex | Claude, stack: Stack, engine: ToolCallingEngine) -> None:
    initial_overflow_count = count_overflows(stack)
    set_long_output_tool_calls(client, engine, [CONTEXT_LENGTH + OVERFLOW_TOKENS])
    assert_summarized(client.send_prompt("Print some long numbers."), engine)
    assert count_overflows(stack) > initial_overflow_count, "No prompt exceeded the context length."


def check_late_overflow_recovery(client: Codex | Claude, stack: Stack, engine: ToolCallingEngine) -> None:
    initial_overflow_count = count_overflows(stack)
    set_long_output_tool_calls(
        client, engine, [CONTEXT_LENGTH + OVERFLOW_TOKENS - MAX_RESULT_DIGITS, CONTEXT_LENGTH + OVERFLOW_TOKENS]
    )
    assert_summarized(client.send_prompt("Print some long numbers."), engine)
    assert count_overflows(stack) > initial_overflow_count, "No prompt exceeded the context length."


def set_long_output_tool_calls(client: Codex | Claude, engine: ToolCallingEngine, prompt_lengths: list[int]) -> None:
    """Make `engine` emit tool calls whose results grow successive prompts to `prompt_lengths` tokens."""

    def generate_output(request: RecordedRequest) -> str:
        if SUMMARY_OUTPUT in request.prompt:
            return FINAL_OUTPUT
        if client.summary_keyword in request.prompt.rpartition("<|im_start|>user")[2].lower() and engine.requests:
            return SUMMARY_OUTPUT
        if len(engine.requests) >= len(prompt_lengths):
            return "I was not asked for a summary."
        digit_count = prompt_lengths[len(engine.requests)] - len(request.prompt_ids)
        call_count = math.ceil(digit_count / MAX_RESULT_DIGITS)
        return "\n".join(
            client.format_shell_call(f"printf %0{digit_count // call_count}d {number}") for number in range(call_count)
        )

    engine.generate_output = generate_output


def assert_summarized(output: str, engine: ToolCallingEngine) -> None:
    prompt_lengths = [len(request.prompt_ids) for request in engine.requests]
    assert FINAL_OUTPUT in output, f"{re.sub('0{100,}', '0…', output)[-1500:]}\nPrompt lengths: {prompt_lengths}"


def count_overflows(stack: Stack) -> float:
    """Count the overflow errors, and the prompts with the notice that Codex gets instead."""
    notice_count = sum(OVERFLOW_NOTICE in request.prompt for request in stack.engines[0].requests)
    lines = stack.http.get("/metrics").text.splitlines()
    error_lines = [line for line in lines if "context_length_exceeded" in line and "_total" in line]
    return notice_count + sum(float(line.split()[-1]) for line in error_lines)


CHECKS = [
    check_file_edit,
    check_compaction_before_overflow,
    check_early_overflow_recovery,
    check_late_overflow_recovery,
]
VARIANTS = {Codex: CodexOverWebSocket, Claude: ClaudeWithDefaultModel}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codex", type=Path, help="path of the executable")
    parser.add_argument("--claude", type=Path, help="path of the executable")
    parser.add_argument("--template", action="append", choices=TEMPLATES)
    options = parser.parse_args()
    programs = {
        client_class: path.absolute()
        for client_class, path in ((Codex, options.codex), (Claude, options.claude))
        if path
    }
    if not programs:
        parser.error("give --codex, --claude or both")
    enter_network_namespace()
    results = []
    for template in options.template or TEMPLATES:
        with run_stack(template) as (stack, engine):
            for client_class, program in programs.items():
                cases = [(client_class, check) for check in CHECKS]
                cases += [(VARIANTS[client_class], check) for check in (check_file_edit, check_late_overflow_recovery)]
                for variant, check in cases:
                    engine.reset()
                    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
                        client = variant(program, Path(home), stack.url)
                        title = f"{template}: {variant.__name__} {check.__name__.replace('_', ' ')}"
                        results.append(run_check(title, check, client=client, stack=stack, engine=engine))
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
