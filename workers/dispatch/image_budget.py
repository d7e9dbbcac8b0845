"""Limits the images of a worker's running engine calls. A tiny request can name a large stored image."""

import contextlib
from collections.abc import Iterator, Sequence

from tokenbus.schemas.errors import ApiError

_MEBIBYTE = 2**20
# Of data URLs. A call holds about three copies of them until it ends.
MAX_IMAGE_BYTES = 128 * _MEBIBYTE
# Large requests may fill only a part of that, so that they cannot shut out requests with ordinary images.
LARGE_REQUEST_BYTES = 4 * _MEBIBYTE
MAX_IMAGE_BYTES_FOR_LARGE_REQUEST = 64 * _MEBIBYTE


class ImageBudget:
    def __init__(self) -> None:
        self._used_bytes = 0

    @contextlib.contextmanager
    def reserve(self, images: Sequence[str]) -> Iterator[None]:
        """Hold the size of `images`. Raise a 429 if it exceeds the budget, unless no other call has images."""
        size = sum(map(len, images))
        max_bytes = MAX_IMAGE_BYTES_FOR_LARGE_REQUEST if size > LARGE_REQUEST_BYTES else MAX_IMAGE_BYTES
        if self._used_bytes and self._used_bytes + size > max_bytes:
            message = f"The images of running requests take {self._used_bytes // _MEBIBYTE} MiB. Try again shortly."
            raise ApiError(429, "overloaded", message)
        self._used_bytes += size
        try:
            yield
        finally:
            self._used_bytes -= size
