"""Sends messages of any size between members, batched per destination."""

import asyncio
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable

import msgspec
from cachetools import TTLCache
from nats.aio.msg import Msg

from tokenbus.bus import subjects
from tokenbus.bus.connection import BROKER_ERRORS, Connection
from tokenbus.bus.pacing import Pacer
from tokenbus.schemas.bus_messages import BusMessage, LargeMessageRef

log = logging.getLogger(__name__)

PULL_TIMEOUT_S = 10
LARGE_MESSAGE_TTL_S = 60

# The MessagePack header of a one-element array. As a prefix, it makes a large message a batch without a copy.
_SINGLE_ELEMENT_ARRAY_HEADER = b"\x91"

_encode = msgspec.msgpack.Encoder().encode
_decode_batch = msgspec.msgpack.Decoder(list[BusMessage]).decode
_decode_pull_request = msgspec.msgpack.Decoder(tuple[int, int]).decode  # A large message's id, and an offset.


class Transport:
    """Batches the messages of one event loop iteration, because waking the receiver costs more than handling one.

    A message larger than `Connection.chunk_size` is replaced by a LargeMessageRef, and the receiver pulls it in chunks.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outbox: defaultdict[str, list[msgspec.Raw]] = defaultdict(list)
        self._outbox_ready = asyncio.Event()
        self._large_messages = TTLCache[int, bytes](float("inf"), LARGE_MESSAGE_TTL_S)
        self._large_message_ids = itertools.count()
        # By `message.key`, such as an attempt id: messages that wait for an earlier large message to be pulled.
        self._deferred_messages: dict[str, list[BusMessage]] = {}

    @property
    def is_flushed(self) -> bool:
        return not self._outbox and not self._large_messages

    async def open(self, handle_message: Callable[[BusMessage], None]) -> None:
        self._handle_message = handle_message
        connection = self._connection
        await connection.nats.subscribe(subjects.make_inbox_subject(connection.name), cb=self._on_batch)
        await connection.nats.subscribe(subjects.make_large_message_subject(connection.name), cb=self._on_pull_request)
        connection.start_task(self._send_batches())
        connection.schedule_periodic(LARGE_MESSAGE_TTL_S, self._expire_large_messages)

    def send_message(self, member_name: str, message: BusMessage) -> None:
        payload = _encode(message)
        if len(payload) > self._connection.chunk_size:
            reference = LargeMessageRef(
                key=message.key, sender=self._connection.name, id=next(self._large_message_ids), size=len(payload)
            )
            self._large_messages[reference.id] = payload
            payload = _encode(reference)
        self._outbox[member_name].append(msgspec.Raw(payload))
        self._outbox_ready.set()

    async def _send_batches(self) -> None:
        pacer = Pacer()
        while True:
            await self._outbox_ready.wait()
            if delay_s := pacer.reserve_send(time.monotonic()):
                await asyncio.sleep(delay_s)
                pacer.record_batch(sum(map(len, self._outbox.values())), time.monotonic())
            self._outbox_ready.clear()
            outbox = self._outbox
            self._outbox = defaultdict(list)
            for member_name, messages in outbox.items():
                for batch in _split_into_batches(messages, self._connection.chunk_size):
                    await self._connection.publish(subjects.make_inbox_subject(member_name), _encode(batch))

    def _expire_large_messages(self) -> None:
        self._large_messages.expire()

    async def _on_batch(self, batch: Msg) -> None:
        for message in self._decode_messages(batch.data):
            self._deliver_message(message)

    def _decode_messages(self, batch: bytes | bytearray) -> list[BusMessage]:
        try:
            return _decode_batch(batch)
        except msgspec.DecodeError as error:
            log.error("cannot decode a message batch; check that all processes run the same version: %s", error)
            self._connection.increment_epoch()
            return []

    def _deliver_message(self, message: BusMessage) -> None:
        if message.key in self._deferred_messages:
            self._deferred_messages[message.key].append(message)
        elif isinstance(message, LargeMessageRef):
            self._deferred_messages[message.key] = []
            self._connection.start_task(self._receive_large_message(message))
        else:
            self._handle_message(message)

    async def _receive_large_message(self, reference: LargeMessageRef) -> None:
        try:
            pulled_messages = self._decode_messages(await self._pull_large_message(reference))
        except BROKER_ERRORS:
            log.warning("failed to pull a message of %d bytes from %s", reference.size, reference.sender)
            pulled_messages = []
            self._connection.increment_epoch()
        for message in pulled_messages + self._deferred_messages.pop(reference.key):
            self._deliver_message(message)

    async def _pull_large_message(self, reference: LargeMessageRef) -> bytearray:
        """Return the message that `reference` announces, encoded as a batch of one."""
        subject = subjects.make_large_message_subject(reference.sender)
        data = bytearray(_SINGLE_ELEMENT_ARRAY_HEADER)
        while (offset := len(data) - len(_SINGLE_ELEMENT_ARRAY_HEADER)) < reference.size:
            response = await self._connection.nats.request(subject, _encode((reference.id, offset)), PULL_TIMEOUT_S)
            data += response.data
        return data

    async def _on_pull_request(self, request: Msg) -> None:
        message_id, offset = _decode_pull_request(request.data)
        if data := self._large_messages.pop(message_id, None):
            end_offset = offset + self._connection.chunk_size
            if end_offset < len(data):
                self._large_messages[message_id] = data  # Reinserting restarts its TTL.
            await self._connection.publish(request.reply, data[offset:end_offset])


def _split_into_batches(messages: list[msgspec.Raw], max_bytes: int) -> list[list[msgspec.Raw]]:
    batches: list[list[msgspec.Raw]] = []
    remaining_bytes = 0
    for message in messages:
        if len(message) > remaining_bytes:
            batches.append([])
            remaining_bytes = max_bytes
        batches[-1].append(message)
        remaining_bytes -= len(message)
    return batches
