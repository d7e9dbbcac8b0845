"""Data in the formats of earlier releases stays readable."""

import asyncio
import contextlib
import io
import time
from hashlib import sha256
from secrets import token_hex

import msgspec
import pytest

from tokenbus.bus import subjects
from tokenbus.bus.connection import Connection
from tokenbus.schemas.ids import generate_ordered_id, is_ordered_id
from tokenbus.schemas.request import DEFAULT_TENANT
from tokenbus.schemas.settings import Settings
from tokenbus.storage import tokenizer_store
from tokenbus.storage.files import FileStore
from tokenbus.storage.object_store import ChunkedObjectStore

TOKENIZER_FILES = {"tokenizer.json": b'{"token": 1}' * 100_000, "config.json": b"{}"}


@contextlib.asynccontextmanager
async def open_connection(url):
    connection = Connection("observer", Settings())
    await connection.open(url)
    try:
        yield connection
    finally:
        await connection.close()


def generate_microsecond_id(prefix):
    """Return an ordered id in the format that precedes UUIDv7."""
    return f"{prefix}{time.time_ns() // 1000:014x}{token_hex(9)}"


@pytest.mark.parametrize("is_stored_uncompressed", [True, False])
def test_tokenizer_round_trip_keeps_digest_with_and_without_compression(broker, is_stored_uncompressed):
    encoded_files = msgspec.msgpack.encode(TOKENIZER_FILES, order="sorted")
    digest = sha256(encoded_files).hexdigest()

    async def upload_and_download_tokenizer():
        async with open_connection(broker) as connection:
            object_store = ChunkedObjectStore(connection, subjects.TOKENIZERS_BUCKET)
            if is_stored_uncompressed:
                await object_store.put(digest, io.BytesIO(encoded_files))
            assert await tokenizer_store.upload_tokenizer(connection, TOKENIZER_FILES) == digest
            assert await tokenizer_store.download_tokenizer(connection, digest) == TOKENIZER_FILES
            return (await object_store.get_info(digest)).size

    stored_size = asyncio.run(upload_and_download_tokenizer())
    assert stored_size == len(encoded_files) if is_stored_uncompressed else stored_size < len(encoded_files) / 10


def test_ordered_ids_sort_by_age_and_after_microsecond_ids():
    ids = [generate_microsecond_id("conv_"), *(generate_ordered_id("conv_") for _ in range(10_000))]
    assert ids == sorted(set(ids))
    assert all(map(is_ordered_id, ids))


def test_file_with_microsecond_id_is_readable_and_listed_before_new_file(stack, client, monkeypatch):
    monkeypatch.setattr("tokenbus.storage.files.generate_ordered_id", generate_microsecond_id)

    async def store_file():
        async with open_connection(stack.broker_url) as connection:
            file_store = FileStore(connection)
            file = await file_store.upload(
                DEFAULT_TENANT,
                io.BytesIO(b"old"),
                name="old.txt",
                purpose="user_data",
                media_type="text/plain",
                retention_s=3600,
            )
            await file_store.publish(DEFAULT_TENANT, file)
            return file.id

    old_id = asyncio.run(store_file())
    new_id = client.files.create(file=("new.txt", b"new"), purpose="user_data").id

    assert client.files.content(old_id).content == b"old"
    listed_ids = [file.id for file in client.files.list(order="asc", limit=1)]
    assert listed_ids[-2:] == [old_id, new_id]
