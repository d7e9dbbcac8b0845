"""A minimal HTTP client, which leaves the CPU to the processes under test."""

import asyncio
import json
import re
import time
from collections.abc import Sequence

import uvloop


def measure_direct_requests(port: int, bodies: Sequence[object], concurrency: int) -> float:
    """POST each of `bodies` to /v1/responses over `concurrency` connections, and return the elapsed seconds."""
    remaining_bodies = iter(bodies)

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for body in remaining_bodies:
            data = json.dumps(body).encode()
            request_head = "POST /v1/responses HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
            writer.write(f"{request_head}content-length: {len(data)}\r\n\r\n".encode() + data)
            response_head = await reader.readuntil(b"\r\n\r\n")
            assert response_head.startswith(b"HTTP/1.1 200"), response_head
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", response_head)[1]))
        writer.close()

    async def run_clients() -> None:
        await asyncio.gather(*(run_client() for _ in range(concurrency)))

    start_time = time.monotonic()
    uvloop.run(run_clients())
    return time.monotonic() - start_time
