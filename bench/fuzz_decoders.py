"""Mutation fuzzer for the request decoders. It reports each exception other than ApiError, and each slow input."""

import argparse
import json
import random
import sys
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from bench.support.fuzz_requests import SEED_REQUESTS
from tokenbus.apis.errors import encode_openai_error
from tokenbus.apis.registry import API_ROUTES
from tokenbus.apis.responses.item_encoder import encode_items
from tokenbus.coordinator.parent_request import create_child_requests
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.request import InferenceRequest, ResponsesCall

MAX_CPU_SECONDS = 1
MAX_BODY_BYTES = 2**20
MAX_MUTATIONS = 4
BYTE_MUTATION_PROBABILITY = 0.15
LARGE_VALUE_PROBABILITY = 0.01
NESTING_DEPTHS = (50, 101, 600, 5000, 100_000)
REPEAT_COUNTS = (3, 129, 2049, 20_000)
# JSON text, because several of these have no Python value that encodes to them.
BOUNDARY_VALUES = [
    *b"null true false 0 -1 1 -0.0 0.5 128 2097152 2147483648 9223372036854775807 -9223372036854775809".split(),
    *b'18446744073709551616 1e308 1e999 5e-324 NaN [] {} [[]] [{}] [null] [""] {"":{}} "" "*" "%s" "%" "a"'.split(),
    *rb'"\u0000" "\ud83d" "\ud83d\ude00" "\n" "\r\n" "tokenbus1:" "tokenbus1:/w==" "tokenbus1:\u00e9" "resp_"'.split(),
    b'"\xff"',
    b'"\xed\xa0\x80"',
    b"9" * 5000,
]

_decode_bus_request = msgspec.msgpack.Decoder(InferenceRequest).decode


def run_decoder(path: str, body: bytes) -> bool:
    """Decode `body` and encode the result as the ingress does. Return False if it is rejected with an ApiError."""
    try:
        call = API_ROUTES[path].decode(body, "tenant")
    except ApiError as error:
        msgspec.json.encode(encode_openai_error(error.info))
        return False
    if isinstance(call, ResponsesCall):
        request = call.request
        # Both are sent back to clients, so they must be valid JSON in UTF-8.
        for echoed_json in (b"{%b}" % call.echo, msgspec.json.encode(encode_items(call.chat_input.items))):
            msgspec.json.decode(echoed_json.decode(), type=msgspec.Raw)
    else:
        request = create_child_requests(call)[-1]
    _decode_bus_request(msgspec.msgpack.encode(request))
    return True


def list_slots(value: Any) -> list[tuple[Any, Any]]:
    """Return the (container, key or index) of every value nested in `value`."""
    if not isinstance(value, dict | list):
        return []
    keys = value if isinstance(value, dict) else range(len(value))
    return [slot for key in keys for slot in ((value, key), *list_slots(value[key]))]


class Mutator:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        slots = list_slots(list(SEED_REQUESTS.values()))
        self._donor_values = [json.dumps(container[key]).encode() for container, key in slots]
        self._field_names = sorted(
            {key for _, key in slots if isinstance(key, str)}
            | {name for route in API_ROUTES.values() for name in route.body_type.__struct_encode_fields__}
        )

    def generate_input(self) -> tuple[str, bytes]:
        path = self._random.choice(list(API_ROUTES))
        request = json.loads(json.dumps(self._random.choice(SEED_REQUESTS[path])))
        for _ in range(self._random.randint(1, MAX_MUTATIONS)):
            self._mutate_structure(request)
        body = msgspec.json.encode(request)
        if self._random.random() < BYTE_MUTATION_PROBABILITY:
            start = self._random.randrange(len(body))
            end = start + self._random.randint(0, 3)
            body = body[:start] + self._random.randbytes(self._random.randint(0, 2)) + body[end:]
        return path, body

    def _mutate_structure(self, request: dict[str, Any]) -> None:
        """Delete, replace or add one value in `request`."""
        container, key = self._random.choice(list_slots(request) or [(request, "model")])
        operation = self._random.choice(("delete", "replace", "replace", "add"))
        if operation == "delete" and container:
            del container[key]
        elif operation == "add" and isinstance(container, dict):
            container[self._random.choice(self._field_names)] = msgspec.Raw(self._generate_value())
        elif container and self._random.random() < LARGE_VALUE_PROBABILITY:
            container[key] = msgspec.Raw(self._enlarge_value(container[key]))
        else:
            container[key] = msgspec.Raw(self._generate_value())

    def _generate_value(self) -> bytes:
        return self._random.choice(self._random.choice((BOUNDARY_VALUES, self._donor_values)))

    def _enlarge_value(self, value: Any) -> bytes:
        """Return the JSON of `value`, repeated or deeply nested."""
        encoded_value = msgspec.json.encode(value)
        if isinstance(value, str | list) and self._random.choice((True, False)):
            count = min(self._random.choice(REPEAT_COUNTS), MAX_BODY_BYTES // len(encoded_value))
            return msgspec.json.encode(value * count)
        prefix, suffix = self._random.choice(
            [
                (b"[", b"]"),
                (b'{"a":', b"}"),
                (b'[{"type":"search_result","content":', b"}]"),
                (b'[{"type":"namespace","name":"n","tools":', b"}]"),
            ]
        )
        depth = self._random.choice(NESTING_DEPTHS)
        return prefix * depth + encoded_value + suffix * depth


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-directory", type=Path, help="where to save the first input of each finding")
    options = parser.parse_args()
    for path in API_ROUTES:
        for request in SEED_REQUESTS[path]:
            API_ROUTES[path].decode(
                json.dumps(request).encode(), "tenant"
            )  # Mutations of a rejected seed reach little.
    mutator = Mutator(options.seed)
    finding_counts = Counter[str]()
    input_count = 0
    accepted_count = 0
    max_cpu_seconds = 0.0
    deadline = time.monotonic() + options.seconds
    while time.monotonic() < deadline:
        path, body = mutator.generate_input()
        input_count += 1
        finding = None
        start_time = time.process_time()
        try:
            accepted_count += run_decoder(path, body)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            finding = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        cpu_seconds = time.process_time() - start_time
        max_cpu_seconds = max(max_cpu_seconds, cpu_seconds)
        if cpu_seconds > MAX_CPU_SECONDS:
            finding = f"over {MAX_CPU_SECONDS} s on {path}"
        if finding is None:
            continue
        finding_counts[finding] += 1
        if finding_counts[finding] == 1:
            print(f"{finding}: input {input_count}, {path}, {len(body)} bytes: {body[:200]!r}", flush=True)
            if options.output_directory:
                options.output_directory.mkdir(parents=True, exist_ok=True)
                (options.output_directory / f"{input_count}.json").write_bytes(body)
    print(f"{input_count} inputs, {accepted_count} accepted, slowest {max_cpu_seconds:.3f} s of CPU")
    print(f"findings: {dict(finding_counts) or 'none'}")
    return bool(finding_counts)


if __name__ == "__main__":
    sys.exit(main())
