"""Estimates an image's token count from its dimensions. Only the engine's processor knows the exact count."""

import math
import struct

_PIXELS_PER_TOKEN = 28 * 28
_MAX_ESTIMATED_TOKENS = 1600  # Most processors scale a larger image down.
_MIN_CORRECTED_TOKENS = 128  # Some processors use a fixed count, however small the image is.
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_JPEG_SEGMENTS = 256
_WEBP_DIMENSION_BITS = 14
_WEBP_DIMENSION_MASK = 2**_WEBP_DIMENSION_BITS - 1


def estimate_image_tokens(data: bytes, image_type: str) -> int:
    try:
        width, height = _read_dimensions(data, image_type)
    except struct.error:  # The engine decides whether the image is valid.
        return _MAX_ESTIMATED_TOKENS
    return max(1, min(math.ceil(width * height / _PIXELS_PER_TOKEN), _MAX_ESTIMATED_TOKENS))


def correct_estimate(token_count: int, overflow_count: int) -> int:
    """Return the estimate `token_count`, doubled for each time that the engine has rejected the prompt."""
    return max(token_count, _MIN_CORRECTED_TOKENS) << overflow_count if overflow_count else token_count


def _read_dimensions(data: bytes, image_type: str) -> tuple[int, ...]:
    """Return the width and height in the header of `data`. Raise struct.error if it has none."""
    if image_type == "png":
        return struct.unpack_from(">II", data, offset=16)
    if image_type == "gif":
        return struct.unpack_from("<HH", data, offset=6)
    return _read_jpeg_dimensions(data) if image_type == "jpeg" else _read_webp_dimensions(data)


def _read_jpeg_dimensions(data: bytes) -> tuple[int, int]:
    offset = 2  # After the start-of-image marker.
    for _ in range(_MAX_JPEG_SEGMENTS):
        marker, length, height, width = struct.unpack_from(">xBHxHH", data, offset)
        if marker in _JPEG_FRAME_MARKERS:
            return width, height
        offset += 2 + length  # `length` excludes the marker's two bytes.
    raise struct.error("no frame header")


def _read_webp_dimensions(data: bytes) -> tuple[int, int]:
    (chunk_type,) = struct.unpack_from("4s", data, offset=12)
    if chunk_type == b"VP8X":
        width_bytes, height_bytes = struct.unpack_from("3s3s", data, offset=24)
        return int.from_bytes(width_bytes, "little") + 1, int.from_bytes(height_bytes, "little") + 1
    if chunk_type == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, offset=21)
        return (bits & _WEBP_DIMENSION_MASK) + 1, (bits >> _WEBP_DIMENSION_BITS & _WEBP_DIMENSION_MASK) + 1
    width, height = struct.unpack_from("<HH", data, offset=26)
    return width & _WEBP_DIMENSION_MASK, height & _WEBP_DIMENSION_MASK
