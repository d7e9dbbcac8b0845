"""Transfers a model's tokenizer files from a dispatcher to the other workers, through the object store."""

import asyncio
import io
import json
from compression import zstd
from hashlib import sha256

import msgspec

from tokenbus.bus import subjects
from tokenbus.bus.connection import Connection
from tokenbus.storage.object_store import ChunkedObjectStore

type TokenizerFiles = dict[str, bytes]  # Content by file name.
# Holds the name of the model family. Present only if the operator has configured one.
FAMILY_FILE = "family"
# The store also holds uncompressed objects. They are MessagePack maps, which never start with these bytes.
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def parse_json_file[T](files: TokenizerFiles, name: str, target_type: type[T]) -> T:
    """Parse the file `name` as `target_type`. A missing file parses as an empty JSON object."""
    try:
        return msgspec.convert(json.loads(files.get(name, b"{}")), target_type, strict=False)
    except ValueError as error:
        raise ValueError(f"its {name} is not valid: {error}") from None


async def upload_tokenizer(connection: Connection, files: TokenizerFiles, stored_digest: str | None = None) -> str:
    """Store `files` if they are not stored yet. Return their object name: the digest of the uncompressed data.

    `stored_digest` names an object that is known to exist, for which the broker is not queried.
    """
    store = ChunkedObjectStore(connection, subjects.TOKENIZERS_BUCKET)
    data = msgspec.msgpack.encode(files, order="sorted")
    digest = sha256(data).hexdigest()
    if digest != stored_digest and await store.get_info(digest) is None:
        await store.put(digest, io.BytesIO(await asyncio.to_thread(zstd.compress, data)))
    return digest


async def download_tokenizer(connection: Connection, digest: str) -> TokenizerFiles:
    store = ChunkedObjectStore(connection, subjects.TOKENIZERS_BUCKET)
    data = b"".join([chunk async for chunk in store.read_chunks(digest)])
    if data.startswith(_ZSTD_MAGIC):
        data = await asyncio.to_thread(zstd.decompress, data)
    files: TokenizerFiles = msgspec.msgpack.decode(data, type=TokenizerFiles)
    return files
