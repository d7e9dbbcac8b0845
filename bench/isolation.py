"""Measures how one tenant's costly inputs affect another tenant's latency and the memory of `tokenbus up`."""

import argparse
import contextlib
import json
import socket
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import psutil
from websockets.sync.client import connect

from bench.support.engine_process import MockEngineProcess
from tests.support.messages import DEFAULT_MESSAGES
from tests.support.mock_vllm import DEFAULT_MODEL_NAME
from tests.support.model import ModelFixture, build_model
from tests.support.raw_http import make_auth_headers, open_connection
from tests.support.raw_websocket import make_websocket_frame_header
from tests.support.stack import Stack

MB = 1_000_000
MAX_LATENCY_S = 1
MAX_GROWTH_MB = 600
REQUEST_TIMEOUT_S = 120
SAMPLE_INTERVAL_S = 0.05
HOLD_S = 3  # How long unfinished and unread requests stay open.
SETTLE_S = 1  # Measuring continues this long after an input.
COSTLY_TENANT_KEY = "key-of-tenant-a"
SMALL_TENANT_KEY = "key-of-tenant-b"
CHAT_PATH = "/v1/chat/completions"
CHAT_BODY = {"model": DEFAULT_MODEL_NAME, "messages": DEFAULT_MESSAGES, "max_tokens": 4}

# Sends an input, and returns the result of each of its requests, such as an HTTP status.
type SendInput = Callable[[], list[object]]


class CostlyTenant:
    """Each `prepare_` method stores or builds what its input needs, which is not measured."""

    def __init__(self, stack: Stack, model: ModelFixture, http: httpx2.Client) -> None:
        self._port = stack.port
        self._model = model
        self._http = http

    def prepare_required_references(self) -> SendInput:
        names = [f"p{index}" for index in range(1500)]
        properties = {name: {"$ref": "#"} for name in names}
        return self._prepare_tool_call({"type": "object", "properties": properties, "required": names})

    def prepare_wide_union(self) -> SendInput:
        properties = {f"p{index}": {"$ref": "#/$defs/u"} for index in range(6000)}
        union = {"anyOf": [{"const": index} for index in range(6000)]}
        return self._prepare_tool_call({"type": "object", "properties": properties, "$defs": {"u": union}})

    def prepare_file_with_choices(self) -> SendInput:
        file = ("large.txt", self._model.make_filler_text(20 * MB).encode(), "text/plain")
        file_id = self._http.post("/v1/files", files={"file": file}).raise_for_status().json()["id"]
        message = {"role": "user", "content": [{"type": "file", "file": {"file_id": file_id}}]}
        return self._prepare_post(CHAT_PATH, CHAT_BODY | {"messages": [message], "n": 128})

    def prepare_parameter_copies(self) -> SendInput:
        return self._prepare_prompts(bias_count=4096, stop_count=64, prompt_count=2048)

    def prepare_largest_accepted_copies(self) -> SendInput:
        return self._prepare_prompts(bias_count=1024, stop_count=0, prompt_count=128)

    def prepare_largest_accepted_choices(self) -> SendInput:
        message = {"role": "user", "content": self._model.make_filler_text(MB // 4)}
        return self._prepare_post(CHAT_PATH, CHAT_BODY | {"messages": [message], "n": 128})

    def prepare_largest_accepted_body(self) -> SendInput:
        message = {"role": "user", "content": self._model.make_filler_text(60 * MB)}
        return self._prepare_post(CHAT_PATH, CHAT_BODY | {"messages": [message]})

    def prepare_arrays_in_ignored_field(self) -> SendInput:
        return self._prepare_post(CHAT_PATH, CHAT_BODY | {"user": "ARRAYS"}, array_count=20 * MB)

    def prepare_arrays_in_schema(self) -> SendInput:
        return self._prepare_tool_call({"type": "object", "examples": "ARRAYS"}, array_count=20 * MB)

    def prepare_arrays_in_tool_arguments(self) -> SendInput:
        function = {"name": "find", "arguments": '{"a":[' + "[]," * 20 * MB + "[]]}"}
        messages = [
            *DEFAULT_MESSAGES,
            {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "call_1", "content": ""},
        ]
        return self._prepare_post(CHAT_PATH, CHAT_BODY | {"messages": messages})

    def prepare_largest_accepted_arrays(self) -> SendInput:
        return self._prepare_post(CHAT_PATH, CHAT_BODY | {"user": "ARRAYS"}, array_count=399_000, request_count=32)

    def prepare_endless_header(self) -> SendInput:
        def send_header() -> list[object]:
            with open_connection(self._port) as connection:
                connection.sendall(b"GET /health/live HTTP/1.1\r\nhost: localhost\r\nx: ")
                return [send_filler(connection, 500 * MB)]

        return send_header

    def prepare_unfinished_frames(self) -> SendInput:
        def send_frames() -> list[object]:
            results: list[object] = []
            with contextlib.ExitStack() as websockets:
                for _ in range(24):
                    url = f"ws://127.0.0.1:{self._port}/v1/responses"
                    headers = make_auth_headers(COSTLY_TENANT_KEY)
                    websocket = websockets.enter_context(
                        connect(url, additional_headers=headers, proxy=None, ping_interval=None, close_timeout=0)
                    )
                    websocket.socket.sendall(make_websocket_frame_header(60 * MB + 1))
                    results.append(send_filler(websocket.socket, 60 * MB))
                time.sleep(HOLD_S)
            return results

        return send_frames

    def prepare_large_conversation_reads(self) -> SendInput:
        path = self._create_conversation(turn_count=24, turn_bytes=10 * MB)
        return lambda: run_in_parallel(lambda: self._http.get(f"{path}?limit=1").status_code, 10)

    def prepare_parallel_appends(self) -> SendInput:
        path = self._create_conversation(turn_count=24, turn_bytes=10 * MB)
        return self._prepare_post(path, {"items": DEFAULT_MESSAGES}, request_count=300)

    def prepare_unread_responses(self) -> SendInput:
        path = self._create_conversation(turn_count=3, turn_bytes=5 * MB)
        request = f"GET {path} HTTP/1.1\r\nhost: localhost\r\nx-api-key: {COSTLY_TENANT_KEY}\r\n\r\n".encode()

        def send_requests() -> list[object]:
            with contextlib.ExitStack() as exit_stack:
                connections = [exit_stack.enter_context(open_connection(self._port)) for _ in range(80)]
                for connection in connections:
                    connection.settimeout(REQUEST_TIMEOUT_S)
                    connection.sendall(request)
                statuses: list[object] = [connection.recv(16).split()[1].decode() for connection in connections]
                time.sleep(HOLD_S)
            return statuses

        return send_requests

    def _create_conversation(self, turn_count: int, turn_bytes: int) -> str:
        """Return the path of the new conversation's items."""
        conversation_id = self._http.post("/v1/conversations", json={}).raise_for_status().json()["id"]
        path = f"/v1/conversations/{conversation_id}/items"
        for _ in range(turn_count):
            self._http.post(path, json={"items": [{"role": "user", "content": "a" * turn_bytes}]}).raise_for_status()
        return path

    def _prepare_prompts(self, *, bias_count: int, stop_count: int, prompt_count: int) -> SendInput:
        body = {
            "model": DEFAULT_MODEL_NAME,
            "prompt": ["a"] * prompt_count,
            "logit_bias": dict.fromkeys(range(bias_count), 1),
            "stop": [f"{index:04}" * 250 for index in range(stop_count)],
        }
        return self._prepare_post("/v1/completions", body)

    def _prepare_tool_call(self, schema: object, array_count: int = 0) -> SendInput:
        tool = {"type": "function", "function": {"name": "find", "parameters": schema}}
        return self._prepare_post(CHAT_PATH, CHAT_BODY | {"tools": [tool], "tool_choice": "required"}, array_count)

    def _prepare_post(self, path: str, body: object, array_count: int = 0, request_count: int = 1) -> SendInput:
        """The string "ARRAYS" in `body` becomes a list of `array_count` empty lists."""
        content = json.dumps(body).encode().replace(b'"ARRAYS"', b"[" + b"[]," * (array_count - 1) + b"[]]")
        return lambda: run_in_parallel(lambda: self._http.post(path, content=content).status_code, request_count)


SCENARIOS = {
    name.removeprefix("prepare_"): method for name, method in vars(CostlyTenant).items() if name.startswith("prepare_")
}


def send_filler(connection: socket.socket, size: int) -> str:
    chunk = b"a" * MB
    try:
        for _ in range(size // MB):
            connection.sendall(chunk)
    except OSError:
        return "closed"
    return "open"


def run_in_parallel(send_request: Callable[[], int], count: int) -> list[object]:
    with ThreadPoolExecutor(count) as executor:
        futures = [executor.submit(send_request) for _ in range(count)]
    return [type(future.exception()).__name__ if future.exception() else future.result() for future in futures]


@contextlib.contextmanager
def sample_periodically[T](take_sample: Callable[[], T]) -> Iterator[list[T]]:
    """Yield a list, to which a thread appends samples until the block ends."""
    samples: list[T] = []
    stop_event = threading.Event()

    def append_samples() -> None:
        while not stop_event.wait(SAMPLE_INTERVAL_S):
            samples.append(take_sample())

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(append_samples)
        try:
            yield samples
        finally:
            stop_event.set()
            future.result()


def measure_memory_mb(stack: Stack) -> float:
    """Return the resident memory of all processes of `stack`, including the broker."""
    total_bytes = 0
    for process in stack.list_processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            total_bytes += process.memory_info().rss
    return total_bytes / MB


def time_small_request(stack: Stack) -> tuple[float, bool]:
    """Return the request's latency in seconds, and whether it succeeded."""
    start_time = time.monotonic()
    try:
        is_success = stack.http.post(CHAT_PATH, json=CHAT_BODY).is_success
    except httpx2.TransportError:
        is_success = False
    return time.monotonic() - start_time, is_success


def run_scenario(name: str, model: ModelFixture, engine: MockEngineProcess) -> bool:
    """Print a table row, and return whether it is within the limits. A new stack has no freed memory to reuse."""
    options = ("--api-key", f"a:{COSTLY_TENANT_KEY}", "--api-key", f"b:{SMALL_TENANT_KEY}")
    with tempfile.TemporaryDirectory() as directory:
        stack = Stack(Path(directory), engine, options=options)
        stack.client.api_key = SMALL_TENANT_KEY
        stack.http.headers.update(make_auth_headers(SMALL_TENANT_KEY))
        http = httpx2.Client(
            base_url=stack.url,
            headers=make_auth_headers(COSTLY_TENANT_KEY),
            timeout=REQUEST_TIMEOUT_S,
            limits=httpx2.Limits(max_connections=None),
            trust_env=False,
        )
        with stack, http:
            send_input = SCENARIOS[name](CostlyTenant(stack, model, http))
            time_small_request(stack)
            initial_memory_mb = measure_memory_mb(stack)
            with (
                sample_periodically(lambda: time_small_request(stack)) as small_requests,
                sample_periodically(lambda: measure_memory_mb(stack)) as memory_samples_mb,
            ):
                results = Counter(send_input())
                time.sleep(SETTLE_S)
    latency_s = max(latency_s for latency_s, _ in small_requests)
    failure_count = sum(not is_success for _, is_success in small_requests)
    growth_mb = max(initial_memory_mb, *memory_samples_mb) - initial_memory_mb
    has_failed = failure_count > 0 or "ReadTimeout" in results
    is_within_limits = latency_s < MAX_LATENCY_S and growth_mb < MAX_GROWTH_MB and not has_failed
    result_text = ", ".join(f"{result} ({count})" for result, count in results.items())
    print(
        f"| {name} | {result_text} | {latency_s:.2f} | {failure_count} of {len(small_requests)} | {growth_mb:.0f}"
        f" | {'yes' if is_within_limits else 'NO'} |",
        flush=True,
    )
    return is_within_limits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", choices=list(SCENARIOS), help="default: all")
    names = parser.parse_args().scenarios or SCENARIOS
    print("| Input of tenant a | Its results | Worst latency of b (s) | Failures of b | Growth (MB) | Within limits |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        model = build_model(Path(directory), "qwen3_coder_v2")
        with MockEngineProcess(model.directory) as engine:
            results = [run_scenario(name, model, engine) for name in names]
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
