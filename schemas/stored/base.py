"""The base class of records, and the envelope that the key-value store puts around every value."""

from typing import Literal

import msgspec


class VersionedRecord(msgspec.Struct, kw_only=True):
    version: Literal[1] = 1


class ValueHeader(VersionedRecord, kw_only=True):
    """A value's first chunk. The other chunks are written before it, under `KEY.WRITE_ID.1` and so on."""

    # Separates the chunks of concurrent writers, and lets a writer recognize its own write after a retry.
    write_id: str = msgspec.field(name="write")
    written_at: float = msgspec.field(name="written")
    chunk_count: int = msgspec.field(name="chunks")
    data: bytes
    # The revision that this one replaced by compare-and-swap. A delete follows these links instead of searching.
    previous_revision: int = msgspec.field(default=0, name="previous")

    def get_chunk_keys(self, key: str) -> list[str]:
        """Return the keys of the chunks that follow the header at `key`."""
        return [f"{key}.{self.write_id}.{index}" for index in range(1, self.chunk_count)]
