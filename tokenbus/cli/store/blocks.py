"""Verifies and rebuilds JetStream's message blocks (`N.blk`), in memory.

A block is a series of records: length (4 bytes), sequence (8), timestamp (8), subject length (2), subject, optional
header length (4) and headers, payload, checksum (8).
"""

import re
import struct
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from tokenbus.cli.store.highwayhash import compute_hashes

_HEADER = struct.Struct("<IQQH")
_HASHED_HEADER_BYTES = slice(4, 20)  # The sequence and the timestamp.
_CHECKSUM_BYTES = 8
_HEADER_LENGTH_BYTES = 4
_MIN_RECORD_BYTES = _HEADER.size + _CHECKSUM_BYTES
_HAS_HEADERS_BIT = 1 << 31  # In the length.
_ERASED_BIT = 1 << 63  # In the sequence.
_TOMBSTONE_BIT = 1 << 62  # In the sequence, since nats-server 2.10: the record deletes an earlier one.
# Matches where a record can start: a length below 32 MiB and a sequence below 2**40, followed by a timestamp between
# the years 2006 and 2116, or by the empty subject of an erased record or a tombstone.
_HEADER_PATTERN = re.compile(
    rb"(?=...[\x00\x01\x80\x81].{5}\x00\x00(?:\x00.{7}[\x10-\x3f]|[\x40\x80].{8}\x00\x00))", re.DOTALL
)
_INDEX_MAGIC = b"\x16\x01"
_INDEX_FIELD_COUNT = 7


class Record(NamedTuple):
    start: int
    end: int
    sequence: int
    flags: int
    subject_end: int
    has_headers: bool


class BlockIndex(NamedTuple):
    """The content of `N.idx`, the only file in which nats-server 2.9 records deletions."""

    first_sequence: int = 0
    last_sequence: int = 0
    deleted_sequences: frozenset[int] = frozenset()


class Block(NamedTuple):
    stream_name: str
    number: int
    data: bytes
    deletion_index: BlockIndex = BlockIndex()

    @property
    def hash_key(self) -> bytes:
        return sha256(f"{self.stream_name}-{self.number}".encode()).digest()


class RebuiltBlock(NamedTuple):
    data: bytes
    message_count: int
    damaged_byte_count: int


def parse_index(data: bytes) -> BlockIndex:
    """Parse an index file. If `data` is invalid or describes an empty block, the result has no last sequence."""
    if not data.startswith(_INDEX_MAGIC):
        return BlockIndex()
    try:
        fields, offset = _read_varints(data, len(_INDEX_MAGIC), _INDEX_FIELD_COUNT)
        message_count, _, first_sequence, _, last_sequence, _, deleted_count = fields
        deleted_offsets, _ = _read_varints(data, offset + _CHECKSUM_BYTES, deleted_count)
    except IndexError:
        return BlockIndex()
    if message_count != last_sequence - first_sequence + 1 - deleted_count:
        return BlockIndex()
    deleted_sequences = frozenset(first_sequence + deleted_offset for deleted_offset in deleted_offsets)
    return BlockIndex(first_sequence, last_sequence if message_count else 0, deleted_sequences)


def find_damaged_blocks(blocks: Sequence[Block]) -> list[Block]:
    """Return those of `blocks` that have an invalid record, or that end before their index does."""
    records_by_block = [list(_parse_records(block.data)) for block in blocks]
    results = iter(_verify_checksums(list(zip(blocks, records_by_block, strict=True))))
    damaged_blocks = []
    for block, records in zip(blocks, records_by_block, strict=True):
        valid_byte_count = sum(record.end - record.start for record in records if next(results))
        last_sequence = max((record.sequence for record in records), default=0)
        if valid_byte_count != len(block.data) or last_sequence < block.deletion_index.last_sequence:
            damaged_blocks.append(block)
    return damaged_blocks


def rebuild_block(block: Block) -> RebuiltBlock:
    """Return the valid records of `block` as a block that needs no index file."""
    index = block.deletion_index
    parts: list[bytes] = []
    message_count = 0
    valid_byte_count = 0
    last_sequence = 0
    last_end = 0
    for record in _salvage_records(block):
        valid_byte_count += record.end - record.start
        if record.flags & _TOMBSTONE_BIT:
            parts.append(block.data[record.start : record.end])
            continue
        if record.flags or record.sequence < index.first_sequence or record.sequence in index.deleted_sequences:
            continue
        # nats-server 2.9 locates a record by its position, so each missing sequence needs a placeholder. A gap that
        # is too large for the skipped bytes comes from a later version, which needs none.
        missing_sequences = range(last_sequence + 1, record.sequence)
        if message_count and len(missing_sequences) * _MIN_RECORD_BYTES <= record.start - last_end:
            parts += _make_placeholders(block.hash_key, missing_sequences)
        parts.append(block.data[record.start : record.end])
        message_count += 1
        last_sequence = record.sequence
        last_end = record.end
    return RebuiltBlock(b"".join(parts), message_count, len(block.data) - valid_byte_count)


def _salvage_records(block: Block) -> Iterator[Record]:
    """Yield the valid records of `block`. It searches every offset, because a length can be damaged too."""
    offsets = (match.start() for match in _HEADER_PATTERN.finditer(block.data))
    candidates = [record for offset in offsets if (record := _parse_record(block.data, offset))]
    last_end = 0
    last_sequence = 0
    for record, is_valid in zip(candidates, _verify_checksums([(block, candidates)]), strict=True):
        if is_valid and record.start >= last_end and (record.flags or record.sequence > last_sequence):
            yield record
            last_end = record.end
            if not record.flags:
                last_sequence = record.sequence


def _parse_records(data: bytes) -> Iterator[Record]:
    offset = 0
    while record := _parse_record(data, offset):
        yield record
        offset = record.end


def _parse_record(data: bytes, offset: int) -> Record | None:
    if offset + _MIN_RECORD_BYTES > len(data):
        return None
    length, sequence, _, subject_length = _HEADER.unpack_from(data, offset)
    end = offset + (length & ~_HAS_HEADERS_BIT)
    subject_end = offset + _HEADER.size + subject_length
    has_headers = bool(length & _HAS_HEADERS_BIT)
    content_start = subject_end
    if has_headers:  # The checksum does not cover the header length.
        content_start += _HEADER_LENGTH_BYTES
        content_start += int.from_bytes(data[subject_end:content_start], "little")
    if not content_start + _CHECKSUM_BYTES <= end <= len(data):
        return None
    flags = sequence & (_ERASED_BIT | _TOMBSTONE_BIT)
    return Record(
        start=offset, end=end, sequence=sequence ^ flags, flags=flags, subject_end=subject_end, has_headers=has_headers
    )


def _verify_checksums(block_records: list[tuple[Block, list[Record]]]) -> list[bool]:
    """Return for each record in `block_records`, in order, whether its checksum is correct."""
    keys = []
    messages = []
    checksums = []
    for block, records in block_records:
        keys += [block.hash_key] * len(records)
        for record in records:
            data = memoryview(block.data)[record.start : record.end]
            subject_end = record.subject_end - record.start
            content_start = subject_end + _HEADER_LENGTH_BYTES if record.has_headers else subject_end
            parts = (data[_HASHED_HEADER_BYTES], data[_HEADER.size : subject_end], data[content_start:-_CHECKSUM_BYTES])
            messages.append(b"".join(parts))
            checksums.append(int.from_bytes(data[-_CHECKSUM_BYTES:], "little"))
    return [actual == expected for actual, expected in zip(compute_hashes(keys, messages), checksums, strict=True)]


def _make_placeholders(hash_key: bytes, sequences: range) -> list[bytes]:
    headers = [_HEADER.pack(_MIN_RECORD_BYTES, sequence | _ERASED_BIT, 0, 0) for sequence in sequences]
    checksums = compute_hashes([hash_key] * len(headers), [header[_HASHED_HEADER_BYTES] for header in headers])
    return [
        header + checksum.to_bytes(_CHECKSUM_BYTES, "little")
        for header, checksum in zip(headers, checksums, strict=True)
    ]


def _read_varints(data: bytes, offset: int, count: int) -> tuple[list[int], int]:
    """Return `count` LEB128 integers from `offset`, and the offset after them. Raise IndexError if `data` ends."""
    values = []
    for _ in range(count):
        start = offset
        while data[offset] & 0x80:
            offset += 1
        offset += 1
        values.append(sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(data[start:offset])))
    return values, offset
