"""A batch file is read if it is unambiguous. Otherwise, the error names the line and the cause."""

import bz2
import gzip
import io
import tarfile
import zipfile

import pytest

from tokenbus.apis.batches.file_format import FileFormatError, convert_to_plain_text
from tokenbus.apis.batches.input_file import read_line, validate_input_file
from tokenbus.apis.batches.line_decoder import decode_line_body
from tokenbus.schemas.errors import ApiError

ENDPOINT = "/v1/responses"
MAX_BYTES = 2**20
MAX_LINES = 10
TEXT = '{"custom_id": "a", "body": {"input": "Grüße 🦉\u2028"}}\n{"custom_id": "b", "body": {"input": "Hi"}}\n'
CONTENT = TEXT.encode()


def make_zip(contents_by_name, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in contents_by_name.items():
            archive.writestr(name, content)
    return file.getvalue()


def convert_content(content):
    target = io.BytesIO()
    convert_to_plain_text(io.BytesIO(content), target, MAX_BYTES)
    return target


def read_lines(content):
    file = convert_content(content)
    validation = validate_input_file(file, ENDPOINT, MAX_LINES)
    assert not validation.errors
    return sorted((read_line(file, location) for location in validation.locations), key=lambda line: line.number)


READABLE_FILES = {
    "gzip": gzip.compress(CONTENT),
    "zip": make_zip({"data/": b"", "data/in.jsonl": CONTENT, "__MACOSX/data/._in.jsonl": b"x"}),
    "cr": CONTENT.replace(b"\n", b"\r"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be-gzip": gzip.compress(TEXT.encode("utf-16-be")),
}


@pytest.mark.parametrize("name", READABLE_FILES)
def test_file_converts_to_same_text(name):
    assert convert_content(READABLE_FILES[name]).getvalue() == CONTENT


UNREADABLE_FILES = [
    (gzip.compress(bytes(3 * MAX_BYTES)), "larger than 1 MiB"),
    (make_zip({"a": b"\n" * 3 * MAX_BYTES}), "larger than 1 MiB"),
    (gzip.compress(CONTENT)[:-12], "cannot be decompressed"),
    (make_zip({"a": CONTENT})[:-30], "cannot be decompressed"),
    (make_zip({"a": CONTENT, "b": CONTENT}), "has 2 files"),
    (make_zip({f"{index}/": b"" for index in range(101)}), "more than 100 entries"),
    (make_zip({"a": CONTENT}, zipfile.ZIP_BZIP2), "other than Deflate"),
    (bz2.compress(CONTENT), "bzip2"),
    (gzip.compress(tarfile.TarInfo("a").tobuf()), "tar"),
    (gzip.compress(gzip.compress(CONTENT)), "nested gzip"),
    (TEXT.encode("utf-16")[:-1], "not valid UTF-16"),
]


@pytest.mark.parametrize(("content", "cause"), UNREADABLE_FILES, ids=[cause for _, cause in UNREADABLE_FILES])
def test_unreadable_file_is_rejected_with_cause(content, cause):
    with pytest.raises(FileFormatError, match=cause):
        convert_content(content)


def test_zip_with_negative_entry_offset_is_rejected(tmp_path):
    content = bytearray(make_zip({"a": CONTENT}))
    content[-4] = 1  # Increases the directory offset of the end record.
    path = tmp_path / "in.zip"
    path.write_bytes(content)
    with path.open("rb") as source, pytest.raises(FileFormatError, match="cannot be decompressed"):
        convert_to_plain_text(source, io.BytesIO(), MAX_BYTES)


def test_integer_custom_id_and_integral_float_are_converted():
    lines = read_lines(
        b'{"custom_id": 7, "body": {"model": "m", "input": "Hi", "max_output_tokens": 40.0}, "score": NaN}\n'
        b'{"custom_id": 8.0, "body": {"model": "m", "input": "Hi", "max_output_tokens": 40}}'
    )
    assert [line.custom_id for line in lines] == ["7", "8"]
    float_call, integer_call = (decode_line_body(ENDPOINT, line.body, "") for line in lines)
    assert float_call.params.sampling == integer_call.params.sampling


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (rb'{"input": [{"role": "user", "content": "Hi \ud83d"}]}', r"`input\[0\].content` has the unpaired surrogate"),
        (rb'{"input": "Hi", "metadata": {"\ud83d": "a"}}', "`metadata` has the unpaired surrogate"),
        (b'{"input": "Hi", "temperature": NaN}', "`temperature` is NaN"),
        (b'{"input": "Hi", "top_p": -Infinity}', "`top_p` is -Infinity"),
        (b'{"input": "Hi", "max_output_tokens": 40.5}', "`max_output_tokens`"),
    ],
)
def test_ambiguous_value_fails_only_its_line(body, cause):
    *_, line = read_lines(CONTENT + b'{"custom_id": "c", "body": %b}' % body)
    with pytest.raises(ApiError, match=cause):
        decode_line_body(ENDPOINT, line.body, "")


@pytest.mark.parametrize(
    ("line", "line_number", "cause"),
    [
        (rb'{"custom_id": "\ud83d", "body": {}}', 3, "`custom_id` has the unpaired surrogate"),
        (b'{"custom_id": NaN, "body": {}}', 3, "`custom_id` is NaN"),
        (b'{"custom_id": 1.5, "body": {}}', 3, "a string or an integer"),
        (b'{"custom_id": 1, "body": {}}\r{"custom_id": "1", "body": {}}', 4, "duplicate of the one on line 3"),
        (b'{"custom_id": "c", "body": {"n": NaN},}', 3, "at column 38"),
        (b"\n" * 200, 101, "lines at most"),
    ],
)
def test_invalid_line_is_reported_with_number_and_cause(line, line_number, cause):
    (error,) = validate_input_file(convert_content(CONTENT + line), ENDPOINT, MAX_LINES).errors
    assert error.line == line_number
    assert cause in error.message
