"""A JetStream KV bucket that splits large values into chunks, and always reads from the stream leader."""

import asyncio
import contextlib
import itertools
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from http import HTTPStatus
from secrets import token_hex
from typing import NamedTuple

import msgspec
from nats.js.api import DiscardPolicy, RawStreamMsg
from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError, NotFoundError
from nats.js.kv import KeyValue

from tokenbus.bus.connection import Connection
from tokenbus.schemas.errors import ApiError, make_unavailable_error
from tokenbus.schemas.stored.base import ValueHeader
from tokenbus.storage.erasure import erase_message, read_message, scan_messages
from tokenbus.storage.jetstream import call_with_retry, ensure_replica_count
from tokenbus.storage.subject_listing import count_messages_by_subject

ABSENT_REVISION = 0  # The expected revision of a key that was never written.

# Effectively unlimited, so that only the TTL and deletes remove revisions. After a crash, nats-server 2.9 can count a
# key's removed revisions too. With a low limit, it then drops the key's newest revision and every later write to it.
_MAX_REVISIONS_PER_KEY = 2**30
_DUPLICATE_WINDOW_S = 120
_MAX_SCAN_WINDOW = 16  # Concurrent reads.
_CHUNK_KEY_SUFFIX = re.compile(r"\.[0-9a-f]{12}\.\d+$")  # See ValueHeader.get_chunk_keys().


class RevisionConflictError(Exception):
    """Another writer has changed the key since it was read."""


class KeyValueEntry(NamedTuple):
    data: bytes
    written_at: float
    revision: int


class RevisionedRecord[T](NamedTuple):
    record: T
    revision: int


class StoredMessage(NamedTuple):
    """One revision of a key or of a chunk."""

    key: str
    revision: int
    header: ValueHeader | None  # None for a chunk or a delete marker.


@contextlib.contextmanager
def ignore_full_storage() -> Iterator[None]:
    """Suppress the 507 of a write that the caller can do without."""
    try:
        yield
    except ApiError as error:
        if error.info.status != HTTPStatus.INSUFFICIENT_STORAGE:
            raise


def make_key(tenant: str, *segments: object) -> str:
    """Join `tenant` and `segments` into a key. The tenant is hex-encoded, because it may contain any character."""
    return ".".join([tenant.encode().hex(), *map(str, segments)])


class KeyValueStore:
    def __init__(self, connection: Connection, name: str, ttl_s: float | None, *, may_shorten_ttl: bool = True) -> None:
        """If `ttl_s` is None, the bucket is never created and keeps its TTL.

        Otherwise its TTL is set to `ttl_s`, except that a longer one stays if `may_shorten_ttl` is false.
        """
        self.name = name
        self.ttl_s = ttl_s or 0
        self._connection = connection
        self._stream_name = f"KV_{name}"
        self._subject_prefix = f"$KV.{name}."
        self._requested_ttl_s = ttl_s
        self._may_shorten_ttl = may_shorten_ttl
        self._bucket_handle: KeyValue | None = None
        connection.epoch_changed.connect(self._invalidate_handle)  # Emitted on a reconnect.

    async def ensure_bucket(self) -> None:
        await self._call_bucket(lambda bucket: bucket.status())

    async def reapply_config(self) -> None:
        """Create the bucket, or restore its settings if another process has changed them."""
        await call_with_retry(self._open_bucket)

    async def fetch_ttl_s(self) -> float:
        """Return the stream's current TTL, which another process may have changed."""
        info = await self._call_bucket(lambda _: self._connection.jetstream.stream_info(self._stream_name))
        return info.config.max_age or 0

    async def put(self, key: str, data: bytes, revision: int | None = None) -> int:
        """Store `data` at `key`, and return the new revision.

        If `revision` is given, raise RevisionConflictError unless it is the key's current revision.
        """
        chunk_size = self._connection.chunk_size
        # The header holds the first chunk.
        chunk_offsets = range(chunk_size, len(data), chunk_size)
        header = ValueHeader(
            write_id=token_hex(6),
            written_at=time.time(),
            chunk_count=1 + len(chunk_offsets),
            data=data[:chunk_size],
            previous_revision=revision or ABSENT_REVISION,
        )
        try:
            for chunk_key, offset in zip(header.get_chunk_keys(key), chunk_offsets, strict=True):
                await self._write_entry(chunk_key, data[offset : offset + chunk_size])
            return await self._write_header(key, header, revision)
        except (ApiError, RevisionConflictError) as error:
            # After any other error, the header may have been stored.
            if not isinstance(error, ApiError) or error.info.status == HTTPStatus.INSUFFICIENT_STORAGE:
                await self._erase_chunks(key, header)
            raise

    async def _write_header(self, key: str, header: ValueHeader, revision: int | None) -> int:
        if revision is None:
            return await self._write_entry(key, msgspec.msgpack.encode(header))
        if new_revision := await self._compare_and_swap(key, msgspec.msgpack.encode(header), revision):
            return new_revision
        # A retried write conflicts with its own first try if only the acknowledgement was lost.
        entry = await self._read_entry(key)
        if entry is None or _decode_header(entry).write_id != header.write_id:
            raise RevisionConflictError(key)
        return entry.revision or 0

    async def get(self, key: str, renew_before: float = 0) -> KeyValueEntry | None:
        """Return the value at `key`. If it was written before `renew_before`, rewrite it to restart its TTL."""
        header_entry = await self._read_entry(key)
        if header_entry is None:
            return None
        header = _decode_header(header_entry)
        chunk_entries = []
        for chunk_key in header.get_chunk_keys(key):
            if (entry := await self._read_entry(chunk_key)) is None:
                if await self.get_revision(key) == header_entry.revision:
                    return None
                return await self.get(key, renew_before)  # The value was replaced, and its old chunks were erased.
            chunk_entries.append(entry)
        if header.written_at < renew_before:
            header.written_at = time.time()
            header.previous_revision = header_entry.revision or 0
            header_entry.value = msgspec.msgpack.encode(header)
            # Ignore conflicts: a concurrent renewal or deletion takes precedence.
            for entry in (*chunk_entries, header_entry):
                if await self._compare_and_swap(entry.key, entry.value or b"", entry.revision or 0):
                    await self.erase_old_revisions(entry.key)
        data = b"".join([header.data, *(entry.value or b"" for entry in chunk_entries)])
        return KeyValueEntry(data, header.written_at, header_entry.revision or 0)

    async def load_record[T](self, key: str, record_type: type[T]) -> T | None:
        entry = await self.get(key)
        return msgspec.msgpack.decode(entry.data, type=record_type) if entry else None

    async def update_record[T](
        self, key: str, record_type: type[T], modify: Callable[[T | None], Awaitable[T | None]]
    ) -> RevisionedRecord[T] | None:
        """Replace the record at `key` with the result of `modify`, by compare-and-swap, and return the stored record.

        `modify` receives None if `key` does not exist, and returns None to write nothing. It reruns on a conflict.
        """
        while True:
            entry = await self.get(key)
            record = msgspec.msgpack.decode(entry.data, type=record_type) if entry else None
            revision = entry.revision if entry else ABSENT_REVISION
            new_record = await modify(record)
            if new_record is None:
                return None if record is None else RevisionedRecord(record, revision)
            data = msgspec.msgpack.encode(new_record)
            with contextlib.suppress(RevisionConflictError):
                if entry is None or data != entry.data:
                    revision = await self.put(key, data, revision)
                return RevisionedRecord(new_record, revision)

    async def get_revision(self, key: str) -> int | None:
        entry = await self._read_entry(key)
        return entry.revision if entry else None

    async def list_child_keys(self, prefix: str) -> list[str]:
        """Return the sorted keys that have one segment after `prefix`. The result may include deleted keys."""
        return sorted(await self._count_revisions(f"{prefix}.*"))

    async def list_descendant_keys(self, prefix: str) -> list[str]:
        """Return the keys below `prefix`, including those of chunks."""
        return list(await self._count_revisions(f"{prefix}.>"))

    async def scan_messages(self) -> AsyncIterator[StoredMessage]:
        """Yield every message that the bucket has when the scan starts, oldest first."""
        info = await self._call_bucket(lambda _: self._connection.jetstream.stream_info(self._stream_name))
        read_bucket_message = partial(
            read_message, self._connection, self._stream_name, subject=f"{self._subject_prefix}>"
        )
        sequence = 1
        window = 1
        while sequence <= info.state.last_seq:
            # Each read returns the first message from its sequence on, so reads in a gap return the same message.
            results = await asyncio.gather(*(read_bucket_message(sequence=sequence + index) for index in range(window)))
            if results[0] is None:  # The broker also reports a block that it cannot read as the end of the stream.
                last_message = await read_bucket_message()
                if last_message is None or (last_message.seq or 0) < sequence:
                    return
                if await read_bucket_message(sequence=sequence) is None:
                    raise make_unavailable_error(f"The stream {self._stream_name} is unreadable at {sequence}.")
                continue
            messages = {message.seq or 0: message for message in itertools.takewhile(bool, results) if message}
            for message_sequence in sorted(messages):
                yield self._parse_message(messages[message_sequence])
            sequence = max(messages) + 1
            window = min(_MAX_SCAN_WINDOW, len(messages) + 1)

    async def has_revisions(self, key: str) -> bool:
        """Return whether the broker's index has `key`, even if the broker cannot read its value."""
        return key in await self._count_revisions(key)

    async def delete(self, key: str) -> bool:
        """Erase all revisions of `key` and their chunks from the disk, and return whether it had a value.

        This writes nothing. The newest revision is erased last, so that no reader ever sees an older one.
        nats-server 2.9 also cannot find a key's remaining revisions once its newest is gone.
        """
        had_value = False
        while revisions := await self._list_revisions(key):  # Repeats if a concurrent writer has added a revision.
            had_value = had_value or revisions[-1].header is not None
            for message in revisions:
                await self.erase_message(message)
        return had_value

    async def delete_descendants(self, prefix: str) -> None:
        """Erase all keys below `prefix`. To list them, the broker visits every key of the bucket."""
        for key in await self.list_descendant_keys(prefix):
            await self.delete(key)

    async def erase_old_revisions(self, key: str) -> None:
        """Erase all revisions of `key` except the newest."""
        revisions = await self._list_revisions(key)
        for message in revisions[:-1]:
            await self.erase_message(message, newest_header=revisions[-1].header)

    async def erase_message(self, message: StoredMessage, newest_header: ValueHeader | None = None) -> None:
        """Erase `message` and its chunks, unless `newest_header` is a renewal of it and therefore shares them."""
        if message.header and (newest_header is None or newest_header.write_id != message.header.write_id):
            await self._erase_chunks(message.key, message.header)
        await erase_message(self._connection, self._stream_name, message.revision)

    async def _erase_chunks(self, key: str, header: ValueHeader) -> None:
        for chunk_key in header.get_chunk_keys(key):
            await self.delete(chunk_key)

    async def _list_revisions(self, key: str) -> list[StoredMessage]:
        """Return the revisions of `key`, oldest first, without their data."""
        connection = self._connection
        subject = self._subject_prefix + key

        def parse_without_data(message: RawStreamMsg) -> StoredMessage:
            revision = self._parse_message(message)
            if revision.header:
                revision.header.data = b""
            return revision

        revisions: list[StoredMessage] = []
        message = await read_message(connection, self._stream_name, subject=subject)
        while message and message.subject == subject:
            revisions.append(parse_without_data(message))
            header = revisions[-1].header
            if header is None or not header.previous_revision:
                break
            message = await read_message(connection, self._stream_name, sequence=header.previous_revision)
        if not revisions or (await self._count_revisions(key)).get(key) == len(revisions):
            return revisions[::-1]
        # An unconditional write, or one by an earlier release, has no link to the revision that it replaced.
        messages = scan_messages(connection, self._stream_name, subject)
        return [parse_without_data(message) async for message in messages]

    def _parse_message(self, message: RawStreamMsg) -> StoredMessage:
        key = (message.subject or "").removeprefix(self._subject_prefix)
        header = None
        if message.data and not _CHUNK_KEY_SUFFIX.search(key):
            header = msgspec.msgpack.decode(message.data, type=ValueHeader)
        return StoredMessage(key, message.seq or 0, header)

    async def _count_revisions(self, key_pattern: str) -> dict[str, int]:
        """Return the number of revisions of each key that matches `key_pattern`."""
        if self._bucket_handle is None:
            await self.reapply_config()
        subject_filter = self._subject_prefix + key_pattern
        counts = await count_messages_by_subject(self._connection, self._stream_name, subject_filter)
        return {subject.removeprefix(self._subject_prefix): count for subject, count in counts.items()}

    async def _write_entry(self, key: str, data: bytes) -> int:
        return await self._call_bucket(lambda bucket: bucket.put(key, data))

    async def _compare_and_swap(self, key: str, data: bytes, revision: int) -> int | None:
        """Write `data` and return the new revision, or return None if `key` is not at `revision`."""

        async def try_update(bucket: KeyValue) -> int | None:
            with contextlib.suppress(KeyWrongLastSequenceError):
                return await bucket.update(key, data, last=revision)
            return None

        return await self._call_bucket(try_update)

    async def _read_entry(self, key: str) -> KeyValue.Entry | None:
        async def try_get(bucket: KeyValue) -> KeyValue.Entry | None:
            with contextlib.suppress(KeyNotFoundError):
                return await bucket.get(key)
            return None

        return await self._call_bucket(try_get)

    async def _call_bucket[T](self, operation: Callable[[KeyValue], Awaitable[T]]) -> T:
        """Run `operation` on the bucket with retries, reopening the bucket after each error."""

        async def run_operation() -> T:
            return await operation(self._bucket_handle or await self._open_bucket())

        return await call_with_retry(run_operation, self._invalidate_handle)

    async def _open_bucket(self) -> KeyValue:
        jetstream = self._connection.jetstream
        replicas = self._connection.replicas
        ttl_s = self._requested_ttl_s
        try:
            config = (await jetstream.stream_info(self._stream_name)).config
        except NotFoundError:
            if ttl_s is None:
                raise
            # Unlike nats-py's `create_key_value`, this leaves `deny_delete` off, so that messages can be erased.
            stream_info = await jetstream.add_stream(
                name=self._stream_name,
                subjects=[f"{self._subject_prefix}>"],
                allow_rollup_hdrs=True,
                discard=DiscardPolicy.NEW,
                duplicate_window=min(_DUPLICATE_WINDOW_S, ttl_s or _DUPLICATE_WINDOW_S),
                max_age=ttl_s,
                max_msgs_per_subject=_MAX_REVISIONS_PER_KEY,
                num_replicas=replicas,
            )
            config = stream_info.config
        if ttl_s is None or not self._may_shorten_ttl:
            ttl_s = max(ttl_s or 0, config.max_age or 0)
        # A direct read may go to a replica that does not have the last write yet.
        if (
            (config.max_age or 0) != ttl_s
            or config.allow_direct
            or config.max_msgs_per_subject != _MAX_REVISIONS_PER_KEY
        ):
            config.max_age = ttl_s
            config.allow_direct = False
            config.max_msgs_per_subject = _MAX_REVISIONS_PER_KEY
            config.duplicate_window = min(config.duplicate_window, ttl_s)
            await jetstream.update_stream(config)
        await ensure_replica_count(self._connection, config)
        self.ttl_s = ttl_s
        self._bucket_handle = await jetstream.key_value(self.name)
        return self._bucket_handle

    def _invalidate_handle(self) -> None:
        self._bucket_handle = None


def _decode_header(entry: KeyValue.Entry) -> ValueHeader:
    return msgspec.msgpack.decode(entry.value or b"", type=ValueHeader)
