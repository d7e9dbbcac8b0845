"""A JetStream object store whose objects are read one chunk at a time, with backpressure."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from hashlib import sha256
from http import HTTPStatus
from secrets import token_hex
from typing import IO

import msgspec
from nats.js.api import Header, ObjectInfo
from nats.js.errors import BucketNotFoundError, NotFoundError
from nats.js.kv import MSG_ROLLUP_SUBJECT
from nats.js.object_store import OBJ_DEFAULT_CHUNK_SIZE, OBJ_DIGEST_TEMPLATE, ObjectStore

from tokenbus.bus.connection import BROKER_ERRORS, Connection
from tokenbus.schemas.errors import ApiError
from tokenbus.storage.erasure import erase_subject, read_message
from tokenbus.storage.jetstream import call_with_retry, ensure_replica_count
from tokenbus.storage.subject_listing import count_messages_by_subject


class ObjectMissingError(Exception):
    """The object does not exist, or was deleted during the read."""


class ChunkedObjectStore:
    def __init__(self, connection: Connection, bucket_name: str) -> None:
        self._connection = connection
        self._bucket_name = bucket_name
        self._stream_name = f"OBJ_{bucket_name}"
        self._is_ttl_removed = False
        self._chunk_prefix = f"$O.{bucket_name}.C."
        self._info_prefix = f"$O.{bucket_name}.M."
        self._chunk_subjects_by_name: dict[str, str] = {}  # Cached, because each read makes the broker load a block.

    async def put(self, name: str, file: IO[bytes]) -> None:
        """Store the content of `file` as the new object `name`.

        nats-py's `ObjectStore.put` purges a failed upload. nats-server 2.9.10 counts purged bytes against its storage
        limit until it restarts, so one upload that does not fit would leave the store full.
        """
        info = await call_with_retry(lambda: self._upload_chunks(name, file))
        publish_info = partial(
            self._connection.jetstream.publish,
            self._make_info_subject(name),
            msgspec.json.encode(info.as_dict()),
            headers={Header.ROLLUP.value: MSG_ROLLUP_SUBJECT},
        )
        try:
            await call_with_retry(publish_info)
        except ApiError as error:
            if error.info.status == HTTPStatus.INSUFFICIENT_STORAGE:  # After another error, the object may exist.
                await self._erase_chunks(info.nuid)
            raise

    async def get_info(self, name: str) -> ObjectInfo | None:
        async def fetch_info() -> ObjectInfo | None:
            store = await self._open_store()
            with contextlib.suppress(NotFoundError):
                return await store.get_info(name)
            return None

        return await call_with_retry(fetch_info)

    async def read_chunks(self, name: str) -> AsyncIterator[bytes]:
        """Yield the chunks of the object `name`, with one request for each.

        nats-py's `ObjectStore.get` uses a consumer, which hangs on a broker restart and outpaces a slow reader.
        """
        info = await self.get_info(name)
        if info is None:
            raise ObjectMissingError(name)
        subject = f"{self._chunk_prefix}{info.nuid}"
        sequence = 0

        async def fetch_next_chunk() -> bytes | None:
            nonlocal sequence
            with contextlib.suppress(NotFoundError):
                chunk = await self._connection.jetstream.get_msg(
                    self._stream_name, seq=sequence + 1, subject=subject, next=True
                )
                sequence = chunk.seq or 0
                return chunk.data
            return None

        for _ in range(info.chunks or 0):
            if (data := await call_with_retry(fetch_next_chunk)) is None:
                raise ObjectMissingError(name)
            yield data

    async def list_names(self) -> list[str]:
        """Return the names of all objects, including those that an earlier release has marked as deleted."""
        return [
            base64.urlsafe_b64decode(subject.removeprefix(self._info_prefix)).decode()
            for subject in await self._list_subjects(self._info_prefix)
        ]

    async def was_stored_before(self, name: str, cutoff_time: float) -> bool:
        return await self._is_last_write_before(self._make_info_subject(name), cutoff_time)

    async def delete(self, name: str) -> None:
        """Erase the object `name` from the disk. Unlike nats-py's `delete`, this writes nothing."""
        if info := await self.get_info(name):
            await self._erase_chunks(info.nuid)
        await erase_subject(self._connection, self._stream_name, self._make_info_subject(name))

    async def delete_interrupted_uploads(self, cutoff_time: float) -> None:
        """Erase the chunks that belong to no object and were last written before `cutoff_time`.

        No object of the bucket may ever be overwritten, because its chunk subject is cached.
        """
        chunk_subjects = set(await self._list_subjects(self._chunk_prefix))
        subjects_by_name = {}
        for name in await self.list_names():
            if self._chunk_subjects_by_name.get(name) in chunk_subjects:
                subjects_by_name[name] = self._chunk_subjects_by_name[name]
            elif info := await self.get_info(name):
                subjects_by_name[name] = f"{self._chunk_prefix}{info.nuid}"
        self._chunk_subjects_by_name = subjects_by_name
        for subject in chunk_subjects.difference(subjects_by_name.values()):
            if await self._is_last_write_before(subject, cutoff_time):
                await erase_subject(self._connection, self._stream_name, subject)

    async def ensure_bucket(self) -> None:
        await call_with_retry(self._open_store)

    async def _upload_chunks(self, name: str, file: IO[bytes]) -> ObjectInfo:
        await self._open_store()
        nuid = token_hex(11)
        digest = sha256()
        chunk_count = 0
        file.seek(0)
        try:
            while chunk := await asyncio.to_thread(file.read, OBJ_DEFAULT_CHUNK_SIZE):
                await self._connection.jetstream.publish(self._chunk_prefix + nuid, chunk)
                digest.update(chunk)
                chunk_count += 1
        except BROKER_ERRORS:
            await self._erase_chunks(nuid)
            raise
        return ObjectInfo(
            name=name,
            bucket=self._bucket_name,
            nuid=nuid,
            size=file.tell(),
            chunks=chunk_count,
            digest=OBJ_DIGEST_TEMPLATE.format(digest=base64.urlsafe_b64encode(digest.digest()).decode()),
        )

    async def _erase_chunks(self, nuid: str) -> None:
        await erase_subject(self._connection, self._stream_name, self._chunk_prefix + nuid)

    async def _open_store(self) -> ObjectStore:
        jetstream = self._connection.jetstream
        try:
            store = await jetstream.object_store(self._bucket_name)
            if self._connection.replicas > 1 or not self._is_ttl_removed:
                config = (await jetstream.stream_info(self._stream_name)).config
                if config.max_age:  # Set by an earlier release.
                    config.max_age = 0
                    await jetstream.update_stream(config)
                self._is_ttl_removed = True
                await ensure_replica_count(self._connection, config)
            return store
        except BucketNotFoundError:
            return await jetstream.create_object_store(self._bucket_name, replicas=self._connection.replicas)

    def _make_info_subject(self, name: str) -> str:
        return self._info_prefix + base64.urlsafe_b64encode(name.encode()).decode()

    async def _list_subjects(self, prefix: str) -> list[str]:
        await self.ensure_bucket()
        return list(await count_messages_by_subject(self._connection, self._stream_name, f"{prefix}*"))

    async def _is_last_write_before(self, subject: str, cutoff_time: float) -> bool:
        message = await read_message(self._connection, self._stream_name, subject=subject)
        return message is not None and message.time is not None and message.time.timestamp() < cutoff_time
