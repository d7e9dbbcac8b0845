"""Stores uploaded and generated files: their content in the object store, and their metadata in a KV bucket.

A batch pins its input file until it has read it. Deleting a pinned file removes only the metadata, and releasing its
last pin then erases the content.
"""

import os
import time
from collections.abc import AsyncIterator, Container
from typing import IO

import msgspec

from tokenbus.bus import subjects
from tokenbus.bus.connection import Connection
from tokenbus.schemas.ids import generate_ordered_id, is_ordered_id
from tokenbus.schemas.stored.batches import MAX_RETENTION_S, StoredFile
from tokenbus.storage import keys
from tokenbus.storage.kv_store import KeyValueStore, make_key
from tokenbus.storage.object_store import ChunkedObjectStore

_NO_TTL = 0  # Files may be kept indefinitely. clean_up_batches() deletes what has expired.
PIN_SEGMENT = "pin"  # Below a batch's work state: TENANT.work.BATCH_ID.FILE_ID.pin


class FileStore:
    def __init__(self, connection: Connection) -> None:
        self.metadata_bucket = KeyValueStore(connection, subjects.BATCHES_BUCKET, _NO_TTL)
        self._object_store = ChunkedObjectStore(connection, subjects.FILES_BUCKET)

    async def upload(
        self, tenant: str, file: IO[bytes], name: str, purpose: str, media_type: str, retention_s: int | None
    ) -> StoredFile:
        """Store the content of `file` and return its metadata. Clients see the file only after publish().

        If `retention_s` is None, the default for `purpose` applies.
        """
        now = int(time.time())
        size = file.seek(0, os.SEEK_END)
        stored_file = StoredFile(
            id=generate_ordered_id("file-"),
            name=name,
            purpose=purpose,
            media_type=media_type,
            size=size,
            created=now,
            expires=now + (retention_s or MAX_RETENTION_S),
            is_expiry_requested=retention_s is not None,
        )
        await self._object_store.put(make_key(tenant, stored_file.id), file)
        return stored_file

    async def publish(self, tenant: str, file: StoredFile) -> None:
        await self.metadata_bucket.put(keys.make_file_key(tenant, file.id), msgspec.msgpack.encode(file))

    async def find(self, tenant: str, file_id: str) -> StoredFile | None:
        """Return the file's metadata, or None if it does not exist or has expired."""
        if not is_ordered_id(file_id):
            return None
        file = await self.metadata_bucket.load_record(keys.make_file_key(tenant, file_id), StoredFile)
        return file if file and not file.is_expired(time.time()) else None

    async def list_ids(self, tenant: str) -> list[str]:
        file_keys = await self.metadata_bucket.list_child_keys(keys.make_file_prefix(tenant))
        return [keys.parse_record_id(key) for key in file_keys]

    def read_chunks(self, tenant: str, file_id: str) -> AsyncIterator[bytes]:
        return self._object_store.read_chunks(make_key(tenant, file_id))

    async def has_content(self, tenant: str, file_id: str) -> bool:
        return await self._object_store.get_info(make_key(tenant, file_id)) is not None

    async def add_pin(self, tenant: str, file_id: str, batch_id: str) -> None:
        """Keep the content until release_pin(). A delete that began earlier may still erase it, so call find() next."""
        await self.metadata_bucket.put(_make_pin_key(tenant, file_id, batch_id), b"")

    async def release_pin(self, tenant: str, file_id: str, batch_id: str) -> None:
        await self.metadata_bucket.delete(_make_pin_key(tenant, file_id, batch_id))
        await self._erase_content_if_unused(tenant, file_id)

    async def delete(self, tenant: str, file_id: str) -> None:
        await self.metadata_bucket.delete(keys.make_file_key(tenant, file_id))
        await self._erase_content_if_unused(tenant, file_id)

    async def remove_ttls(self) -> None:
        """Remove the TTLs that an earlier release has set. It sets that of the KV bucket whenever it connects."""
        await self.metadata_bucket.reapply_config()
        await self._object_store.ensure_bucket()

    async def delete_expired(self, now: float) -> None:
        for key in await self.metadata_bucket.list_child_keys(keys.ALL_TENANTS_FILE_PREFIX):
            file = await self.metadata_bucket.load_record(key, StoredFile)
            if file is None or file.is_expired(now):  # None is the delete marker of an earlier release.
                await self.delete(keys.parse_tenant(key), keys.parse_record_id(key))

    async def delete_orphaned_content(self, cutoff_time: float, batch_files: Container[tuple[str, str]]) -> None:
        """Erase the content from before `cutoff_time` that has neither metadata nor a pin.

        `batch_files` has the (tenant, file id) pairs that are kept regardless.
        """
        await self._object_store.delete_interrupted_uploads(cutoff_time)
        published_keys = set(await self.metadata_bucket.list_child_keys(keys.ALL_TENANTS_FILE_PREFIX))
        for name in await self._object_store.list_names():
            tenant = keys.parse_tenant(name)
            file_id = keys.parse_record_id(name)
            if keys.make_file_key(tenant, file_id) in published_keys or (tenant, file_id) in batch_files:
                continue
            if await self._object_store.was_stored_before(name, cutoff_time):
                await self._erase_content_if_unused(tenant, file_id)

    async def _erase_content_if_unused(self, tenant: str, file_id: str) -> None:
        # Read in the opposite order to add_pin() and find(), so that one of two concurrent callers sees the other.
        if await self.metadata_bucket.get_revision(keys.make_file_key(tenant, file_id)):
            return
        if not await self.metadata_bucket.list_child_keys(_make_pin_prefix(tenant, file_id, batch_id="*")):
            await self._object_store.delete(make_key(tenant, file_id))


def _make_pin_prefix(tenant: str, file_id: str, batch_id: str) -> str:
    return f"{keys.BatchWorkKeys(tenant, batch_id).prefix}.{file_id}"


def _make_pin_key(tenant: str, file_id: str, batch_id: str) -> str:
    return f"{_make_pin_prefix(tenant, file_id, batch_id)}.{PIN_SEGMENT}"
