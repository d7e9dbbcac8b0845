"""Compiles and matches the Lark or regex grammar of a custom tool's input."""

import subprocess
import sys
import time
from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer

from tokenbus.formats.schema_budget import SchemaBudget, SchemaError

MAX_GRAMMAR_LENGTH = 20_000
_BYTES_PER_DEADLINE_CHECK = 32
_MAX_ERROR_CHARACTERS = 200
_MAX_TRIAL_SECONDS = 0.1
_ELEMENTS_PER_TRIAL = 2500  # The budget's charge for starting a process.
_TRIAL_CACHE_SIZE = 256
# SIGPROF ends the process when it has used the CPU time in its first argument.
_TRIAL_PROGRAM = """
import signal, sys
from llguidance import LLMatcher, LLTokenizer
tokenizer = LLTokenizer("byte")
source = sys.stdin.buffer.read().decode()
signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
LLMatcher(tokenizer, source, log_level=0)
signal.setitimer(signal.ITIMER_PROF, 0)
"""


def check_input_grammar(grammar: object, budget: SchemaBudget) -> None:
    """Raise SchemaError unless `grammar`, an object with `syntax` and `definition`, is valid and compiles quickly."""
    source = _convert_grammar(grammar)
    if isinstance(grammar, dict) and grammar["syntax"] == "lark":
        budget.charge_elements(_ELEMENTS_PER_TRIAL)
        if not _compiles_within_timeout(source):
            raise SchemaError(f"the grammar's `definition` takes more than {_MAX_TRIAL_SECONDS} s to compile")
    start_time = time.thread_time()
    _create_matcher(source)
    budget.charge_compile_time(start_time)


@lru_cache(_TRIAL_CACHE_SIZE)
def _compiles_within_timeout(source: str) -> bool:
    """Compile `source` in a child process.

    llguidance expands Lark terminals inline, which can take exponential time and memory, and cannot be interrupted.
    """
    command = [sys.executable, "-P", "-c", _TRIAL_PROGRAM, str(_MAX_TRIAL_SECONDS)]
    process = subprocess.run(command, input=source.encode(), check=False)
    if process.returncode > 0:  # An exception in the program. A signal gives a negative code.
        process.check_returncode()
    return process.returncode == 0


def _convert_grammar(grammar: object) -> str:
    """Return `grammar` in llguidance's format."""
    match grammar:
        case {"definition": str(definition)} if len(definition) > MAX_GRAMMAR_LENGTH:
            raise SchemaError(f"the grammar's `definition` has more than {MAX_GRAMMAR_LENGTH} characters")
        case {"syntax": "lark", "definition": str(definition)}:
            return LLMatcher.grammar_from_lark(definition)
        case {"syntax": "regex", "definition": str(definition)}:
            return LLMatcher.grammar_from_regex(definition)
        case _:
            raise SchemaError("a grammar needs a `definition`, and the `syntax` lark or regex")


def _create_matcher(source: str) -> LLMatcher:
    matcher = LLMatcher(_get_byte_tokenizer(), source, log_level=0)
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0][:_MAX_ERROR_CHARACTERS]
        raise SchemaError(f"the grammar's `definition` is invalid: {reason}")
    return matcher


def matches_input_grammar(grammar: object, text: str, deadline: float) -> bool:
    """Return whether all of `text` matches `grammar`. Raise TimeoutError at the `time.thread_time()` `deadline`."""
    matcher = _create_matcher(_convert_grammar(grammar))
    data = text.encode()
    for offset in range(0, len(data), _BYTES_PER_DEADLINE_CHECK):
        if time.thread_time() > deadline:
            raise TimeoutError
        if not matcher.consume_tokens(list(data[offset : offset + _BYTES_PER_DEADLINE_CHECK])):
            return False
    return matcher.is_accepting()


@cache
def _get_byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
