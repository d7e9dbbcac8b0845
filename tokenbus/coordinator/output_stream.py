"""The interface through which a running API call is read, and the loop that reads it."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from tokenbus.schemas.errors import ApiError, ErrorInfo
from tokenbus.schemas.request import RequestParams
from tokenbus.schemas.stored.tokens import Usage


class OutputStream(Protocol):
    """The client's bytes for one API call. A non-streaming call has one read, which returns the body."""

    @property
    def params(self) -> RequestParams: ...

    @property
    def is_done(self) -> bool:
        """Whether `read` has returned the last bytes."""

    @property
    def usage(self) -> Usage:
        """Complete once `is_done` is true."""

    async def read(self) -> bytes:
        """Wait for the next bytes. Raise ApiError if the call has failed."""

    async def encode_failure(self, error_info: ErrorInfo) -> bytes:
        """Return the events that end an already started stream with `error_info`."""

    def cancel(self) -> None:
        """Abort the call and free its resources. It has no effect once the call is done."""


# Receives the bytes, and whether they are the last.
type OutputWriter = Callable[[bytes, bool], Awaitable[None]]


async def forward_output(stream: OutputStream, write: OutputWriter, *, encode_errors: bool = False) -> None:
    """Pass all of `stream` to `write`, and cancel `stream` on any exit.

    An ApiError propagates, unless `encode_errors` is set and output has been written: then it is written as events.
    """
    has_written = False
    try:
        while not stream.is_done:
            try:
                data = await stream.read()
            except ApiError as error:
                if not (encode_errors and has_written):
                    raise
                await write(await stream.encode_failure(error.info), True)
                return
            await write(data, stream.is_done)
            has_written = True
    finally:
        stream.cancel()


async def read_body(stream: OutputStream) -> bytes:
    """Return the body of the non-streaming call `stream`."""
    try:
        return await stream.read()
    finally:
        stream.cancel()
