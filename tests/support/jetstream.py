"""Reads the state of a broker's JetStream streams."""

import asyncio
from dataclasses import dataclass

import nats
from nats.js.api import StreamInfo

RESPONSES_STREAM = "KV_tokenbus_responses"


@dataclass
class JetStreamInspector:
    url: str

    def get_streams(self) -> dict[str, StreamInfo]:
        async def fetch_stream_infos() -> list[StreamInfo]:
            async with await nats.connect(self.url, allow_reconnect=False) as connection:
                return await connection.jetstream().streams_info()

        return {info.config.name: info for info in asyncio.run(fetch_stream_infos())}

    def get_total_bytes(self) -> int:
        """Return the size of all streams, including key-value buckets and object stores."""
        return sum(info.state.bytes for info in self.get_streams().values())

    def count_writes(self) -> int:
        """Return the number of messages that have ever been stored."""
        return sum(info.state.last_seq for info in self.get_streams().values())
