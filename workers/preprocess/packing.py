"""Converts token ids to and from protobuf packed varints. Every id takes PACKED_ID_BYTES bytes."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Encoding

from tokenbus.schemas.bus_messages import PACKED_ID_BYTES

_PAYLOAD_BITS = 7  # Per varint byte.
_PAYLOAD_MASK = 0x7F
_CONTINUATION_BIT = 0x80


class TokenIdPacker:
    """Packs ids through a lookup table, without a Python object per id. `replacements` maps old to new ids."""

    def __init__(self, vocabulary_size: int, replacements: dict[int, int] | None = None) -> None:
        token_ids = np.arange(vocabulary_size)
        for token_id, replacement_id in (replacements or {}).items():
            token_ids[token_id] = replacement_id
        self._varint_table = _encode_varints(token_ids)

    def pack_encoding(self, encoding: Encoding) -> bytes:
        token_ids: np.ndarray = np.from_dlpack(encoding.ids_dlpack)
        varints: np.ndarray = self._varint_table.take(token_ids, axis=0)
        return varints.tobytes()


def pack_ids(token_ids: Sequence[int]) -> bytes:
    return _encode_varints(np.array(token_ids, dtype=np.int64)).tobytes()


def _encode_varints(token_ids: np.ndarray) -> np.ndarray:
    low_bytes = (token_ids & _PAYLOAD_MASK) | _CONTINUATION_BIT
    middle_bytes = ((token_ids >> _PAYLOAD_BITS) & _PAYLOAD_MASK) | _CONTINUATION_BIT
    high_bytes = token_ids >> (2 * _PAYLOAD_BITS)
    return np.stack([low_bytes, middle_bytes, high_bytes], axis=1).astype(np.uint8)


def unpack_ids(packed_ids: bytes) -> list[int]:
    varints = np.frombuffer(packed_ids, np.uint8).reshape(-1, PACKED_ID_BYTES).astype(np.int64)
    low_bytes, middle_bytes, high_bytes = varints.T
    token_ids = low_bytes & _PAYLOAD_MASK
    token_ids |= (middle_bytes & _PAYLOAD_MASK) << _PAYLOAD_BITS
    token_ids |= high_bytes << (2 * _PAYLOAD_BITS)
    return list(token_ids.tolist())
