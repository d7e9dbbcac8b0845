"""Measures routes and commands at two input sizes, and how much a large request delays another stream."""

import base64
import itertools
import json
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from websockets.sync.client import connect

from bench.support.engine_process import MockEngineProcess
from bench.support.load import measure_direct_requests
from tests.support.model import build_model
from tests.support.process import TOKENBUS_EXECUTABLE
from tests.support.stack import Stack

SENTENCE = "Tokens cross the bus, and the owner keeps count of them. "
SENTENCE_TOKENS = 13


def make_pdf_base64(page_count: int, salt: int) -> str:
    text = b"BT /F1 9 Tf 9 TL 20 780 Td " + b"(%d %b) ' " % (salt, SENTENCE.encode()) * 40 + b"ET"
    page = b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 3 0 R/Resources<</Font<</F1 4 0 R>>>>>>"
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Count %d/Kids[%b]>>"
        % (page_count, b" ".join(b"%d 0 R" % (5 + index) for index in range(page_count))),
        b"<</Length %d>>stream\n%b\nendstream" % (len(text), text),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        *[page] * page_count,
    ]
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % pair for pair in enumerate(objects, 1))
    return base64.b64encode(b"%PDF-1.4\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF").decode()


def make_tools(count: int, salt: int) -> list[dict]:
    schema = {"type": "object", "properties": {"path": {"type": "string", "description": SENTENCE}}}
    return [
        {"name": f"tool_{salt}_{index}", "description": SENTENCE * 8, "parameters": schema} for index in range(count)
    ]


def make_messages(count: int, salt: int) -> list[dict]:
    odd_count = count | 1  # The last message must be a user message.
    return [
        {"role": ("user", "assistant")[index % 2], "content": f"{salt} {index} {SENTENCE}"}
        for index in range(odd_count)
    ]


def make_text(token_count: int, salt: int) -> str:
    return f"{salt} " + SENTENCE * (token_count // SENTENCE_TOKENS)


def make_pdf_messages(page_count: int, salt: int) -> list[dict]:
    return [{"role": "user", "content": [{"type": "input_file", "file_data": make_pdf_base64(page_count, salt)}]}]


# The large size, the path, and a function that builds the body. A new `salt` makes the body miss all caches.
REQUESTS = {
    "Responses, tools": (500, "/v1/responses", lambda size, salt: {"input": "Hi", "tools": make_tools(size, salt)}),
    "Responses, tools under `required`": (
        500,
        "/v1/responses",
        lambda size, salt: {"input": "Hi", "tools": make_tools(size, salt), "tool_choice": "required"},
    ),
    "Responses, messages": (5000, "/v1/responses", lambda size, salt: {"input": make_messages(size, salt)}),
    "Chat, messages": (5000, "/v1/chat/completions", lambda size, salt: {"messages": make_messages(size, salt)}),
    "Messages, messages": (5000, "/v1/messages", lambda size, salt: {"messages": make_messages(size, salt)}),
    "Responses, prompt tokens": (200_000, "/v1/responses", lambda size, salt: {"input": make_text(size, salt)}),
    "Completions, prompt tokens": (200_000, "/v1/completions", lambda size, salt: {"prompt": make_text(size, salt)}),
    "`/tokenize`, tokens": (200_000, "/tokenize", lambda size, salt: {"prompt": make_text(size, salt)}),
    "Responses, PDF pages": (300, "/v1/responses", lambda size, salt: {"input": make_pdf_messages(size, salt)}),
    "Background stream, prompt tokens": (
        200_000,
        "/v1/responses",
        lambda size, salt: {"input": make_text(size, salt), "background": True, "stream": True},
    ),
}


def measure_ms(action) -> float:
    start_time = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start_time)


def measure_post_ms(stack: Stack, path: str, body: dict) -> float:
    data = json.dumps({"model": stack.engines[0].name, **body})
    return measure_ms(lambda: stack.http.post(path, content=data).raise_for_status())


def print_scaling_row(name: str, large_size: int, measure) -> None:
    """Print the best of three `measure(size, salt)` results, for a tenth of `large_size` and for all of it."""
    small_ms, large_ms = (
        min(measure(size, salt) for salt in range(size, size + 3)) for size in (large_size // 10, large_size)
    )
    print(f"| {name} | {large_size // 10:,} | {small_ms:.0f} | {large_size:,} | {large_ms:.0f} |", flush=True)


def measure_websocket_ms(stack: Stack, token_count: int, salt: int) -> float:
    with connect(f"ws://127.0.0.1:{stack.port}/v1/responses", max_size=None) as socket:

        def run_turn() -> None:
            socket.send(
                json.dumps(
                    {"type": "response.create", "model": stack.engines[0].name, "input": make_text(token_count, salt)}
                )
            )
            assert any('"response.completed"' in event for event in socket)

        return measure_ms(run_turn)


def measure_cold_chain_ms(stack: Stack, turn_count: int) -> float:
    """Return the latency of continuing a chain of `turn_count` turns on a restarted preprocess worker."""
    previous_id = None
    for index in range(turn_count):
        body = {"model": stack.engines[0].name, "input": make_text(100, index), "previous_response_id": previous_id}
        previous_id = stack.http.post("/v1/responses", json=body).json()["id"]
    stack.kill_role("preprocess")
    time.sleep(4)  # Lets the supervisor restart the worker.
    return measure_post_ms(stack, "/v1/responses", {"input": "Hi", "previous_response_id": previous_id})


def measure_longest_gap_ms(stack: Stack, path: str, body: dict | None) -> float:
    """Return the longest gap between the chunks of a 100 tokens/s stream while `body` is posted to `path`."""
    data = json.dumps({"model": "fast", **(body or {})}).encode()
    arrivals = []

    def read_stream() -> None:
        with stack.http.stream(
            "POST", "/v1/responses", json={"model": "slow", "input": "Hi", "stream": True}
        ) as response:
            arrivals.extend(time.perf_counter() for _ in response.iter_raw())

    reader_thread = threading.Thread(target=read_stream)
    reader_thread.start()
    time.sleep(0.3)
    if body:
        stack.http.post(path, content=data)
    reader_thread.join()
    return 1000 * max(later - earlier for earlier, later in itertools.pairwise(arrivals))


def main(directory: Path) -> None:
    model = build_model(directory / "model")
    with (
        MockEngineProcess(model.directory, name="fast") as fast_engine,
        MockEngineProcess(model.directory, SENTENCE * 25, token_interval_s=0.01, name="slow") as slow_engine,
    ):
        start_time = time.perf_counter()
        with Stack(directory, fast_engine, slow_engine) as stack:
            stack.wait_until_ready()
            print(f"From `tokenbus up` to ready: {time.perf_counter() - start_time:.1f} s")
            elapsed_ms = measure_ms(lambda: subprocess.run([TOKENBUS_EXECUTABLE, "--help"], capture_output=True))
            print(f"`tokenbus --help`: {elapsed_ms:.0f} ms")
            time.sleep(1)
            print("| Request | Size | ms | Size | ms |\n|---|---|---|---|---|")
            for name, (large_size, path, make_body) in REQUESTS.items():
                print_scaling_row(
                    name,
                    large_size,
                    lambda size, salt, path=path, make_body=make_body: measure_post_ms(
                        stack, path, make_body(size, salt)
                    ),
                )
            print_scaling_row(
                "WebSocket, prompt tokens", 200_000, lambda size, salt: measure_websocket_ms(stack, size, salt)
            )
            short_chain_ms = measure_cold_chain_ms(stack, 50)
            long_chain_ms = measure_cold_chain_ms(stack, 500)
            print(f"| Chain on a cold worker, turns | 50 | {short_chain_ms:.0f} | 500 | {long_chain_ms:.0f} |")
            print(f"Longest gap in a stream, alone: {measure_longest_gap_ms(stack, '', None):.0f} ms")
            for name, (large_size, path, make_body) in REQUESTS.items():
                gap_ms = measure_longest_gap_ms(stack, path, make_body(large_size, 0))
                print(f"Longest gap beside {name}, {large_size:,}: {gap_ms:.0f} ms")
            elapsed_ms = measure_longest_gap_ms(stack, "/v1/responses", {"input": "word " * 12_000_000})
            print(f"Longest gap beside a 60 MB prompt: {elapsed_ms:.0f} ms")
            measure_direct_requests(stack.port, [{"model": "fast", "input": "Hi"}] * 100_000, concurrency=64)
            response_id = stack.http.post("/v1/responses", json={"model": "fast", "input": "Hi"}).json()["id"]
            for path in (
                f"/v1/responses/{response_id}",
                f"/v1/responses/{response_id}/input_items",
                "/v1/files",
                "/v1/batches",
            ):
                elapsed_ms = min(
                    measure_ms(lambda path=path: stack.http.get(path).raise_for_status()) for _ in range(3)
                )
                print(f"Among 100,000 stored responses, GET {path.replace(response_id, 'ID')}: {elapsed_ms:.0f} ms")
            elapsed_ms = measure_ms(lambda: stack.http.delete(f"/v1/responses/{response_id}").raise_for_status())
            print(f"Among 100,000 stored responses, DELETE: {elapsed_ms:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
