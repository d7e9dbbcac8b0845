"""HighwayHash-64, the checksum of nats-server's records. It has no maintained Python package.

The hash is sequential within a message, so numpy computes it for many messages in parallel.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type _Lanes = NDArray[np.uint64]  # One row of four 64-bit lanes per message.

_PACKET_BYTES = 32
_HALF_PACKET_BYTES = 16
_WORD_BYTES = 4
_LOW_HALF = np.uint64(0xFFFFFFFF)
_HALF_BITS = np.uint64(32)
_FINAL_ROUND_COUNT = 4
_INITIAL_MUL0 = np.array([0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3], np.uint64)
_INITIAL_MUL1 = np.array([0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377], np.uint64)
_HALF_ZIPPER_ORDER = np.array([3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7])
_ZIPPER_ORDER = np.concatenate([_HALF_ZIPPER_ORDER, _HALF_ZIPPER_ORDER + _HALF_PACKET_BYTES])


def compute_hashes(keys: Sequence[bytes], messages: Sequence[bytes]) -> list[int]:
    """Return the hash of each of `messages`, under the 32-byte key at the same index of `keys`."""
    if not messages:
        return []
    # Longest first, so that the messages that have a packet at any index are a prefix of the rows.
    order = sorted(range(len(messages)), key=lambda index: -len(messages[index]))
    sorted_messages = [messages[index] for index in order]
    key_lanes = _read_lanes(b"".join(keys[index] for index in order))
    state = np.empty((4, len(messages), 4), np.uint64)  # v0, v1, mul0 and mul1 in the specification.
    state[0] = _INITIAL_MUL0 ^ key_lanes
    state[1] = _INITIAL_MUL1 ^ _swap_halves(key_lanes)
    state[2] = _INITIAL_MUL0
    state[3] = _INITIAL_MUL1
    _absorb_full_packets(state, sorted_messages)
    _absorb_remainders(state, sorted_messages)
    for _ in range(_FINAL_ROUND_COUNT):
        _absorb_packets(state, _swap_halves(state[0][:, [2, 3, 0, 1]]))
    hashes = np.empty(len(messages), np.uint64)
    hashes[order] = state[:, :, 0].sum(axis=0)
    return list(map(int, hashes))


def _absorb_full_packets(state: _Lanes, messages: list[bytes]) -> None:
    """`messages` must be sorted by decreasing length."""
    packet_counts = [len(message) // _PACKET_BYTES for message in messages]
    packets = _read_lanes(
        b"".join(
            memoryview(message)[: count * _PACKET_BYTES] for message, count in zip(messages, packet_counts, strict=True)
        )
    )
    first_packet_indexes = np.cumsum([0, *packet_counts[:-1]])
    row_count = len(messages)
    for packet_index in range(packet_counts[0]):
        while packet_counts[row_count - 1] <= packet_index:
            row_count -= 1
        _absorb_packets(state[:, :row_count], packets.take(first_packet_indexes[:row_count] + packet_index, axis=0))


def _absorb_remainders(state: _Lanes, messages: list[bytes]) -> None:
    remainders = [message[len(message) - len(message) % _PACKET_BYTES :] for message in messages]
    rows = [index for index, remainder in enumerate(remainders) if remainder]
    sizes = np.array([len(remainders[row]) for row in rows], np.uint64)[:, np.newaxis]
    row_state = np.ascontiguousarray(state[:, rows])
    row_state[0] += (sizes << _HALF_BITS) + sizes
    words = row_state[1].view(np.uint32)
    words[:] = (words << sizes.astype(np.uint32)) | (words >> (_HALF_BITS - sizes).astype(np.uint32))
    _absorb_packets(row_state, _read_lanes(b"".join(_pad_remainder(remainders[row]) for row in rows)))
    state[:, rows] = row_state


def _pad_remainder(remainder: bytes) -> bytes:
    aligned_size = len(remainder) - len(remainder) % _WORD_BYTES
    packet = remainder[:aligned_size]
    if len(remainder) >= _HALF_PACKET_BYTES:
        return packet.ljust(_PACKET_BYTES - _WORD_BYTES, b"\0") + remainder[-_WORD_BYTES:]
    if tail := remainder[aligned_size:]:
        packet = packet.ljust(_HALF_PACKET_BYTES, b"\0") + bytes([tail[0], tail[len(tail) // 2], tail[-1]])
    return packet.ljust(_PACKET_BYTES, b"\0")


def _absorb_packets(state: _Lanes, packets: _Lanes) -> None:
    v0, v1, mul0, mul1 = state
    v1 += mul0 + packets
    mul0 ^= (v1 & _LOW_HALF) * (v0 >> _HALF_BITS)
    v0 += mul1
    mul1 ^= (v0 & _LOW_HALF) * (v1 >> _HALF_BITS)
    v0 += v1.view(np.uint8).take(_ZIPPER_ORDER, axis=1).view(np.uint64)
    v1 += v0.view(np.uint8).take(_ZIPPER_ORDER, axis=1).view(np.uint64)


def _swap_halves(lanes: _Lanes) -> _Lanes:
    return (lanes << _HALF_BITS) | (lanes >> _HALF_BITS)


def _read_lanes(data: bytes) -> _Lanes:
    return np.frombuffer(data, np.uint64).reshape(-1, 4)
