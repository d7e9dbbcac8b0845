"""Mutation fuzzer for the grammar builder, the schema validator and the output parsers, in every model family.

Reports each exception other than ApiError, and each input that takes over 1 s of CPU time. Exits with 1 if it finds
any. A case depends only on its seed, so `--seed N --cases 1` repeats it.
"""

import argparse
import contextlib
import copy
import itertools
import json
import logging
import random
import re
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from tests.support.expensive_schemas import EXPENSIVE_SCHEMA_FACTORIES
from tests.support.family_samples import SAMPLE_CALLS, load_family_pipeline
from tests.support.messages import DEFAULT_MESSAGES, make_function_tool
from tests.support.model import FAMILY_TOKEN_PATTERN
from tests.support.pipeline import split_randomly
from tokenbus.formats.schema_budget import SchemaBudget, SchemaError
from tokenbus.formats.schema_keywords import KEYWORDS
from tokenbus.formats.schema_validator import check_strict_schema, find_violation
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.request import INPUT_GRAMMAR_KEYWORD

MAX_CASE_SECONDS = 1.0
MAX_OUTPUT_CHARACTERS = 50_000
MAX_REPORT_CHARACTERS = 1000
LARGE_INPUT_PROBABILITY = 0.02
GRAMMAR_PROBABILITY = 0.05  # Of a custom tool's grammar in a validator case. A Lark grammar starts a process.
FAMILY_NAMES = sorted(SAMPLE_CALLS)
SEED_SCHEMA = {
    "type": "object",
    "properties": {
        "q": {"type": "string", "minLength": 1, "maxLength": 9},
        "n": {"anyOf": [{"type": "integer", "minimum": 0}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"enum": ["a", "", 1]}, "maxItems": 3},
        "node": {"allOf": [{"$ref": "#/$defs/node"}, {"required": ["id"]}]},
    },
    "required": ["q"],
    "$defs": {"node": {"properties": {"id": {"type": "string", "pattern": "^a+$"}, "next": {"$ref": "#/$defs/node"}}}},
}
SEED_VALUE = {"q": "oak", "n": 2, "tags": ["a", 1], "node": {"id": "aa", "next": {"id": "a"}}}
SEED_GRAMMARS = (
    {"syntax": "lark", "definition": 'start: "(" item ("," item)* ")" | start start\nitem: /[a-z]+/ | start{1,3}\n'},
    {"syntax": "regex", "definition": "(a|b)*a[ab]{20}\\d+"},
)
KEYS = (*KEYWORDS, *SEED_VALUE, "$defs", "$id", "$schema", "description", "unevaluatedItems", "", "\0")
VALUES = (
    *(None, True, False, 0, 1, -1, 2.0, 0.1, 1e308, 1e-320, 10**5, 2**63, 10**400),
    *("", "string", "array", "object", "integer", "uri", "date", "regex", "^$", "(", "(?=a)", "(a+)+$", "\\p{L}{99}"),
    *("#", "#/$defs/node", "#/properties/n/anyOf/0", "#/required", "#/%", "other.json", "<think>", "橋", "a" * 5000),
    *([], {}, [[]], [{}], [None], ["q", "q"], ["string", "null"], {"$ref": "#"}, [{"$ref": "#"}] * 2, {"q": ["n"]}),
)
TEXT_FRAGMENTS = (*'{}[]()":,\\\n <>|*', "null", "1e999", "9" * 5000, "\\ud800", "橋", "None", "{1,99999}", '"name"')


def mutate_json(value: Any, rng: random.Random) -> Any:
    """Return a copy of the object `value` with a few members replaced, added or removed."""
    value = json.loads(json.dumps(value))
    for _ in range(rng.randrange(5)):
        containers = [value]
        for container in containers:
            children = container.values() if isinstance(container, dict) else container
            containers += [child for child in children if isinstance(child, dict | list)]
        container = rng.choice(containers)
        replacement = copy.deepcopy(rng.choice(containers if rng.random() < 0.3 else VALUES))
        if isinstance(container, list):
            container.insert(rng.randint(0, len(container)), replacement)
        elif container and rng.random() < 0.1:
            del container[rng.choice(list(container))]
        else:
            container[rng.choice(list(container) if container and rng.random() < 0.3 else KEYS)] = replacement
    return value


def mutate_text(text: str, rng: random.Random) -> str:
    """Return `text` with a few spans removed, repeated, or replaced with a marker or a fragment of syntax."""
    fragments = (*TEXT_FRAGMENTS, *FAMILY_TOKEN_PATTERN.findall(text), *re.findall("<[^<>]+>", text))
    for _ in range(rng.randrange(6)):
        start = rng.randint(0, len(text))
        end = min(start + rng.choice((0, 1, 3, 10, 100)), len(text))
        replacement = rng.choice(("", text[start:end], rng.choice(fragments)))
        repeat_count = 10_000 if rng.random() < LARGE_INPUT_PROBABILITY else rng.choice((1, 1, 2, 5))
        text = (text[:start] + replacement * repeat_count + text[end:])[:MAX_OUTPUT_CHARACTERS]
    return text


def generate_schema(rng: random.Random) -> dict[str, Any]:
    if rng.random() < LARGE_INPUT_PROBABILITY:
        return mutate_json(rng.choice(EXPENSIVE_SCHEMA_FACTORIES)(rng.choice((30, 300, 1500, 6000))), rng)
    return mutate_json(SEED_SCHEMA, rng)


def make_request_fields(schema: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    """Return Chat Completions fields that use `schema` for a tool, for the output, or for both."""
    is_strict = rng.random() < 0.5
    tool = make_function_tool("find", {})
    tool["function"] |= {"parameters": schema, "strict": is_strict}
    tool_fields = {"tools": [tool], "tool_choice": rng.choice(("auto", "required", "none"))}
    output_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": is_strict}}
    output_fields = {"response_format": output_format}
    return rng.choice((tool_fields, tool_fields, output_fields, tool_fields | output_fields))


def make_grammar_case(rng: random.Random) -> tuple[Callable[[], object], object]:
    family_name = rng.choice(FAMILY_NAMES)
    fields = make_request_fields(generate_schema(rng), rng)
    return partial(load_family_pipeline(family_name).preprocess, DEFAULT_MESSAGES, **fields), (family_name, fields)


def make_parser_case(rng: random.Random) -> tuple[Callable[[], object], object]:
    family_name = rng.choice(FAMILY_NAMES)
    pipeline = load_family_pipeline(family_name)
    prefix = rng.choice(("", "Text. ", "<think>Hm.</think>", json.dumps(SEED_VALUE)))
    text = mutate_text(prefix + SAMPLE_CALLS[family_name] * rng.randint(1, 2), rng)
    token_ids = pipeline.model.encode(text)
    chunks = [token_ids] if rng.random() < 0.3 else split_randomly(token_ids, rng)
    fields = make_request_fields(SEED_SCHEMA, rng) | rng.choice(({}, {}, {"stop": ["oak"]}))
    finish_reason = rng.choice(("stop", "length"))
    return partial(pipeline.parse_output, chunks, finish_reason=finish_reason, **fields), (family_name, text)


def make_validator_case(rng: random.Random) -> tuple[Callable[[], object], object]:
    if rng.random() < GRAMMAR_PROBABILITY:
        grammar = rng.choice(SEED_GRAMMARS)
        schema = {INPUT_GRAMMAR_KEYWORD: grammar | {"definition": mutate_text(grammar["definition"], rng)}}
        json_text = json.dumps(mutate_text("(a,(b))(ab)", rng))
    else:
        schema = generate_schema(rng)
        json_text = json.dumps(mutate_json(SEED_VALUE | {"p0": 0}, rng))

    def validate_output() -> None:
        try:
            check_strict_schema(schema, SchemaBudget())
        except SchemaError:  # Preprocess converts it to an ApiError.
            return
        find_violation(schema, json_text)

    return validate_output, (json_text, schema)


def run_case(seed: int) -> tuple[str, str | None]:
    """Run the case of `seed`. Return the name of its target, and a report if it is a finding."""
    rng = random.Random(seed)
    make_case = rng.choice((make_grammar_case, make_parser_case, make_validator_case))
    run_target, case_input = make_case(rng)
    problem = None
    start_time = time.process_time()
    try:
        with contextlib.suppress(ApiError):
            run_target()
    except KeyboardInterrupt:
        raise
    except BaseException:  # A Rust panic is not an Exception.
        problem = traceback.format_exc(limit=-3)[:MAX_REPORT_CHARACTERS]
    cpu_seconds = time.process_time() - start_time
    if problem is None and cpu_seconds > MAX_CASE_SECONDS:
        problem = f"{cpu_seconds:.1f} s of CPU time"
    report = f"seed {seed}: {problem}\ninput: {repr(case_input)[:MAX_REPORT_CHARACTERS]}\n" if problem else None
    return make_case.__name__.removeprefix("make_").removesuffix("_case"), report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="time limit")
    parser.add_argument("--seed", type=int, default=0, help="seed of the first case; each later case adds 1")
    parser.add_argument("--cases", type=int, help="maximum number of cases")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    case_counts: Counter[str] = Counter()
    finding_count = 0
    deadline = time.monotonic() + arguments.seconds
    for seed in itertools.islice(itertools.count(arguments.seed), arguments.cases):
        if time.monotonic() > deadline:
            break
        target_name, report = run_case(seed)
        case_counts[target_name] += 1
        if report:
            finding_count += 1
            print(report, flush=True)
    print(f"{finding_count} findings in {case_counts.total()} cases: {dict(case_counts)}")
    sys.exit(1 if finding_count else 0)


if __name__ == "__main__":
    main()
