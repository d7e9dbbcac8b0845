"""Validates attachments and converts them to prompt text. Each is either included or rejected, never dropped."""

import asyncio
import base64
import codecs
import io
import json
import re
from abc import ABC, abstractmethod
from hashlib import sha256
from secrets import token_hex
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from cachetools import LRUCache
from msgspec.structs import replace

from tokenbus.schemas.errors import ApiError, make_bad_request_error, quote_text
from tokenbus.schemas.stored.items import Attachment, Message, PromptItem, ToolResultItem
from tokenbus.workers.preprocess import pdf
from tokenbus.workers.preprocess.image_tokens import estimate_image_tokens
from tokenbus.workers.preprocess.stored_files import StoredFiles

# A marker and the image's index replace each image in the text until the template has been rendered.
_IMAGE_MARKER_PREFIX = f"i{token_hex(8)}"
IMAGE_MARKER_PATTERN = re.compile(_IMAGE_MARKER_PREFIX + r"(\d{6})")

MAX_TEXT_EXPANSION_CHARACTERS = 2**22  # PDFs are compressed, so their text can be larger than they are.

_HEAD_CHARACTERS = 2048  # How much of an attachment is decoded to detect its file type.
_DATA_URL_PATTERN = re.compile(r"\s*data:([^,]{0,300}),", re.IGNORECASE)
_REMOTE_URL_PATTERN = re.compile(r"\s*[a-z][a-z0-9+.-]{1,20}://", re.IGNORECASE)
_IMAGE_TYPES_BY_SIGNATURE = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_RIFF_FORMAT_FIELD = slice(8, 12)
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0e-\x19]")
# Checked first, because Python's decoder skips invalid characters and may stop at the first padding.
_BASE64_PATTERN = re.compile(r"[\w+/\s-]*+[=\s]*+", re.ASCII)
_BASE64_BLOCK_CHARACTERS = 4
_PDF_CACHE_MAX_CHARACTERS = 2**25
_NO_VISION_MESSAGE = "This model, or its engine, cannot take images."


def make_attachment_error(message: str) -> ApiError:
    return make_bad_request_error(message, code="unsupported_content")


class ConvertedItems(NamedTuple):
    items: list[PromptItem]  # With string content. Image markers are indexes into the two lists below.
    images: list[str]  # Data URLs.
    image_token_estimates: list[int]


def list_attachments(items: list[PromptItem]) -> list[Attachment]:
    contents = (item.content for item in items if isinstance(item, Message | ToolResultItem))
    return [part for content in contents if isinstance(content, list) for part in content if not isinstance(part, str)]


class AttachmentReader:
    def __init__(self) -> None:
        # Keyed by tenant and digest. Every request of a conversation contains the same PDFs.
        self._pdf_text_cache = LRUCache[tuple[str, bytes], str](_PDF_CACHE_MAX_CHARACTERS, getsizeof=len)

    async def read_attachments(
        self, items: list[PromptItem], stored_files: StoredFiles, *, tenant: str, supports_vision: bool
    ) -> ConvertedItems:
        """Convert `items`. Their files' text may exceed the files' size by at most MAX_TEXT_EXPANSION_CHARACTERS."""
        converted = ConvertedItems([], [], [])
        remaining_characters = MAX_TEXT_EXPANSION_CHARACTERS

        async def convert_part(part: str | Attachment, is_assistant: bool) -> str:
            nonlocal remaining_characters
            if isinstance(part, str):
                return part
            _validate_attachment_type(part, is_assistant=is_assistant, supports_vision=supports_vision)
            if part.kind == "refusal":
                return part.data or ""
            source = await _open_source(part, stored_files)
            if image_type := _detect_image_type(source.head):
                if not supports_vision:
                    raise make_attachment_error(_NO_VISION_MESSAGE)
                data = await source.read_bytes()
                converted.images.append(f"data:image/{image_type};base64,{base64.b64encode(data).decode()}")
                converted.image_token_estimates.append(estimate_image_tokens(data, image_type))
                return f"{_IMAGE_MARKER_PREFIX}{len(converted.images) - 1:06}"
            if part.kind == "image":
                raise make_attachment_error("The image is not a PNG, JPEG, GIF or WebP file.")
            text = await self._read_pdf(source, tenant) if _is_pdf(source.head) else await _read_text_file(source)
            remaining_characters -= len(text) - source.size
            if remaining_characters < 0:
                raise make_attachment_error(f"{source.label} has too much text: {len(text)} characters.")
            name_attribute = f" name={json.dumps(source.name, ensure_ascii=False)}" if source.name else ""
            return f"<file{name_attribute}>\n{text}\n</file>"

        for item in items:
            if isinstance(item, Message | ToolResultItem) and not isinstance(item.content, str):
                is_assistant = isinstance(item, Message) and item.role == "assistant"
                item = replace(
                    item, content="\n".join([await convert_part(part, is_assistant) for part in item.content])
                )
            converted.items.append(item)
        return converted

    async def _read_pdf(self, source: _AttachmentSource, tenant: str) -> str:
        data = await source.read_bytes()
        digest = await asyncio.to_thread(lambda: sha256(data).digest())
        if (text := self._pdf_text_cache.get((tenant, digest))) is None:
            try:
                text = await pdf.extract_pdf_text(data)
            except pdf.PdfReadError as error:
                raise make_attachment_error(f"{source.label} is a PDF that {error}.") from None
            if len(text) <= _PDF_CACHE_MAX_CHARACTERS:
                self._pdf_text_cache[tenant, digest] = text
        return text


def _validate_attachment_type(part: Attachment, *, is_assistant: bool, supports_vision: bool) -> None:
    if part.kind == "refusal" and not is_assistant:
        raise make_attachment_error("A refusal part belongs in an assistant message only.")
    if part.kind == "audio":
        raise make_attachment_error("Audio is not supported.")
    if part.kind == "image" and not supports_vision:
        raise make_attachment_error(_NO_VISION_MESSAGE)


async def _open_source(part: Attachment, stored_files: StoredFiles) -> _AttachmentSource:
    if part.data or not part.file_id:
        return _InlineSource(part)
    name = part.name or stored_files.files_by_id[part.file_id].name
    return _StoredSource(replace(part, name=name), await stored_files.read_bytes(part.file_id))


class _AttachmentSource(ABC):
    head: bytes  # The first bytes, from which the file type is detected.

    def __init__(self, part: Attachment, size: int) -> None:
        self.name = part.name
        self.size = size
        # The subject of error messages.
        self.label = f"The {part.kind} {quote_text(part.name)}" if part.name else f"The {part.kind}"

    @abstractmethod
    async def read_bytes(self) -> bytes: ...


class _StoredSource(_AttachmentSource):
    def __init__(self, part: Attachment, data: bytes) -> None:
        super().__init__(part, len(data))
        self._data = data
        self.head = data[:_HEAD_CHARACTERS]

    async def read_bytes(self) -> bytes:
        return self._data


class _InlineSource(_AttachmentSource):
    """Encoded data, of which only `head` is decoded before the file type is validated."""

    def __init__(self, part: Attachment) -> None:
        super().__init__(part, len(part.data or ""))
        if not part.data:
            raise make_attachment_error(f"{self.label} is empty or has no source. Provide its data or a file id.")
        if _REMOTE_URL_PATTERN.match(part.data):
            raise make_attachment_error(
                f"{self.label} is a remote URL, and tokenbus fetches nothing. Send it as a data URL."
            )
        url_header = _DATA_URL_PATTERN.match(part.data)
        self._encoded_data = part.data
        self._payload_offset = url_header.end() if url_header else 0
        self._is_base64 = url_header is None or url_header[1].lower().rstrip().endswith("base64")
        head_end = self._payload_offset + _HEAD_CHARACTERS
        encoded_head = part.data[self._payload_offset : head_end]
        if self._is_base64 and head_end < len(part.data):
            encoded_head = _drop_partial_base64_block(encoded_head)
        self.head = self._decode_payload(encoded_head)

    async def read_bytes(self) -> bytes:
        return await asyncio.to_thread(self._decode_payload, self._encoded_data[self._payload_offset :])

    def _decode_payload(self, payload: str) -> bytes:
        if not self._is_base64:
            return unquote_to_bytes(payload)
        try:
            if not _BASE64_PATTERN.fullmatch(payload):
                raise ValueError
            # This decoder accepts both alphabets, line breaks and excess padding.
            return base64.urlsafe_b64decode(payload + "==")
        except ValueError:
            raise make_attachment_error(f"{self.label} is not valid base64.") from None


def _drop_partial_base64_block(encoded_head: str) -> str:
    characters = "".join(encoded_head.split())
    return characters[: len(characters) - len(characters) % _BASE64_BLOCK_CHARACTERS]


def _detect_image_type(head: bytes) -> str | None:
    for signature, image_type in _IMAGE_TYPES_BY_SIGNATURE.items():
        if head.startswith(signature):
            return None if image_type == "webp" and head[_RIFF_FORMAT_FIELD] != b"WEBP" else image_type
    return None


def _is_pdf(head: bytes) -> bool:
    return head.lstrip(codecs.BOM_UTF8 + b"\r\n \t").startswith(b"%PDF-")


async def _read_text_file(source: _AttachmentSource) -> str:
    encoding = json.detect_encoding(source.head)  # Reads the byte-order mark.
    if _CONTROL_CHARACTER_PATTERN.search(source.head.decode(encoding, "replace")):
        raise make_attachment_error(f"{source.label} is neither a PDF nor a text file.")
    try:
        codecs.getincrementaldecoder(encoding)().decode(source.head)  # Rejects most invalid files without a full read.
        return io.TextIOWrapper(io.BytesIO(await source.read_bytes()), encoding).read()
    except UnicodeError:
        raise make_attachment_error(f"{source.label} is not a PDF, or text in UTF-8. Save it as UTF-8.") from None
