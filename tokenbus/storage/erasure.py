"""Erases JetStream messages. A purge or a TTL leaves a message's bytes in the broker's block file, but this does not.

Erasing publishes nothing, so it also works on a full store.
"""

from collections.abc import AsyncIterator

from nats.js.api import RawStreamMsg
from nats.js.errors import APIError, NotFoundError

from tokenbus.bus.connection import Connection
from tokenbus.storage.jetstream import call_with_retry

_SEQUENCE_NOT_FOUND_ERROR_CODE = 10043  # JSSequenceNotFoundErrF
_DELETE_FAILED_ERROR_CODE = 10057  # JSStreamMsgDeleteFailedF


async def read_message(
    connection: Connection, stream_name: str, *, sequence: int | None = None, subject: str | None = None
) -> RawStreamMsg | None:
    """Return the message at `sequence`, the last one of `subject`, or with both the first one from `sequence` on."""

    async def fetch_message() -> RawStreamMsg | None:
        try:
            return await connection.jetstream.get_msg(
                stream_name, seq=sequence, subject=subject, next=bool(sequence and subject)
            )
        except NotFoundError:
            return None

    return await call_with_retry(fetch_message)


async def scan_messages(
    connection: Connection, stream_name: str, subject: str, first_sequence: int = 1
) -> AsyncIterator[RawStreamMsg]:
    """Yield the messages that match `subject`, oldest first. The broker searches all blocks from `first_sequence`."""
    while message := await read_message(connection, stream_name, sequence=first_sequence, subject=subject):
        first_sequence = (message.seq or 0) + 1
        yield message


async def erase_message(connection: Connection, stream_name: str, sequence: int) -> None:
    """Overwrite and remove the message at `sequence`, if it exists. The cost does not depend on the stream's size."""

    async def delete_message() -> None:
        try:
            await connection.jetstream.delete_msg(stream_name, sequence)
        except NotFoundError:
            pass
        except APIError as error:
            if error.err_code == _SEQUENCE_NOT_FOUND_ERROR_CODE:
                return
            if error.err_code != _DELETE_FAILED_ERROR_CODE:
                raise
            # The broker uses this code for a missing message too.
            message = await read_message(connection, stream_name, sequence=sequence)
            if message is None:
                return
            if not (await connection.jetstream.stream_info(stream_name)).config.deny_delete:
                raise
            # An update cannot clear `deny_delete`, so such a stream can only be purged.
            await connection.jetstream.purge_stream(stream_name, seq=sequence + 1, subject=message.subject)

    await call_with_retry(delete_message)


async def erase_subject(connection: Connection, stream_name: str, subject: str) -> None:
    """Erase all messages that match `subject`, oldest first. The cost grows with the stream's number of blocks."""
    async for message in scan_messages(connection, stream_name, subject):
        await erase_message(connection, stream_name, message.seq or 0)
