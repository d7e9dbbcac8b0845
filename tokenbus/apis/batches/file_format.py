"""Converts a batch's input file to uncompressed UTF-8 with LF line ends."""

import contextlib
import errno
import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO, cast

_MIB = 2**20
_HEADER_BYTES = 1024
_GZIP_SIGNATURE = b"\x1f\x8b"
_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")  # A first entry, or the end of an empty archive.
_ZIP_DIRECTORY_ENTRY_SIGNATURE = b"PK\x01\x02"
_MAX_ZIP_ENTRIES = 100
# Each is the offset of a signature, the signature, and the format that has it.
_UNSUPPORTED_FORMATS = (
    (0, b"BZh", "bzip2"),
    (0, b"\xfd7zXZ", "xz"),
    (0, b"\x28\xb5\x2f\xfd", "Zstandard"),
    (0, b"7z\xbc\xaf", "7z"),
    (0, b"PAR1", "Parquet"),
    (257, b"ustar\x00", "tar"),
    (257, b"ustar  \x00", "tar"),
    (0, _GZIP_SIGNATURE, "nested gzip"),
    (0, _ZIP_SIGNATURES[0], "nested zip"),
)
# zipfile raises RuntimeError for an encrypted entry, and ValueError for an invalid offset or name.
_ARCHIVE_ERRORS = (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


class FileFormatError(Exception):
    """The file cannot be read as text. The message names the cause."""


def convert_to_plain_text(source: IO[bytes], target: IO[bytes], max_decompressed_bytes: int) -> None:
    """Write the text of the seekable `source`, which may be gzip, zip, UTF-16 or UTF-32, to `target`.

    Invalid UTF-8 is copied unchanged, so that validation can name its line.
    """
    try:
        with _open_content(source) as content:
            for text in _read_text(content):
                if content is not source and content.tell() > max_decompressed_bytes:
                    limit_mib = max_decompressed_bytes / _MIB
                    raise FileFormatError(f"The decompressed file is larger than {limit_mib:g} MiB.")
                target.write(text.encode(errors="surrogateescape"))
    except UnicodeDecodeError as error:
        raise FileFormatError(f"The file is not valid {error.encoding.upper()}: {error.reason}.") from None
    except _ARCHIVE_ERRORS as error:
        raise FileFormatError(f"The file cannot be decompressed: {error}") from None
    except OSError as error:
        if error.errno != errno.EINVAL:  # From a seek to an invalid offset.
            raise
        raise FileFormatError("The file cannot be decompressed: the zip archive has an invalid offset.") from None


def _read_header(file: IO[bytes]) -> bytes:
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    file.seek(0)
    return header


def _open_content(source: IO[bytes]) -> contextlib.AbstractContextManager[IO[bytes]]:
    header = _read_header(source)
    if header.startswith(_GZIP_SIGNATURE):
        return cast(IO[bytes], gzip.GzipFile(fileobj=source, mode="rb"))
    if header.startswith(_ZIP_SIGNATURES):
        return _open_zip_entry(source)
    return contextlib.nullcontext(source)


def _open_zip_entry(source: IO[bytes]) -> IO[bytes]:
    # ZipFile loads the whole directory, which takes ten times its size in memory.
    chunks = iter(partial(source.read, _MIB), b"")
    if sum(chunk.count(_ZIP_DIRECTORY_ENTRY_SIGNATURE) for chunk in chunks) > _MAX_ZIP_ENTRIES:
        raise FileFormatError(f"The zip archive has more than {_MAX_ZIP_ENTRIES} entries. It must have one file.")
    archive = zipfile.ZipFile(source)
    entries = [entry for entry in archive.infolist() if not (entry.is_dir() or _is_macos_metadata(entry.filename))]
    if len(entries) != 1:
        raise FileFormatError(f"The zip archive has {len(entries)} files. It must have one, in JSON Lines.")
    # With the other methods, zipfile does not bound the output of one read.
    if entries[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FileFormatError("The zip archive has a compression method other than Deflate.")
    return archive.open(entries[0])


def _is_macos_metadata(path: str) -> bool:
    return path.startswith("__MACOSX/") or path.endswith(".DS_Store")


def _read_text(content: IO[bytes]) -> Iterator[str]:
    header = _read_header(content)
    for offset, signature, format_name in _UNSUPPORTED_FORMATS:
        if header.startswith(signature, offset):
            raise FileFormatError(f"The file is in {format_name} format. Use JSON Lines: plain, gzip or zip.")
    encoding = json.detect_encoding(header)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    reader = io.TextIOWrapper(content, encoding=encoding, errors=errors)
    try:
        yield from iter(partial(reader.read, _MIB), "")
    finally:
        if not content.closed:
            reader.detach()  # Otherwise it closes `content`.
