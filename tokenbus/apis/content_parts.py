"""Decodes the content parts of Chat Completions and Responses messages."""

from typing import Annotated

import msgspec

from tokenbus.apis.decoding import MAX_LIST_LENGTH, require_field
from tokenbus.schemas.errors import make_bad_request_error, quote_text
from tokenbus.schemas.stored.items import Attachment, Content, make_content

_TEXT_TYPES = frozenset({None, "text", "input_text", "output_text", "reasoning_text", "summary_text"})


class ImageUrl(msgspec.Struct):
    url: str | None = None


class FileSource(msgspec.Struct):
    file_data: str | None = None
    file_url: str | None = None
    file_id: str | None = None
    filename: str | None = None


class ContentPart(FileSource):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    file: FileSource | None = None


type ContentSpec = str | Annotated[list[ContentPart], MAX_LIST_LENGTH] | None


def parse_content(spec: ContentSpec, param_path: str) -> Content:
    if not isinstance(spec, list):
        return spec or ""
    return make_content([_parse_part(part, f"{param_path}[{index}]") for index, part in enumerate(spec)])


def _parse_part(part: ContentPart, param_path: str) -> str | Attachment:
    if part.type in ("image_url", "input_image") or part.image_url:
        url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url
        return Attachment("image", url, part.file_id)
    source = part.file or part
    if part.type in ("file", "input_file") or source.file_data or source.file_url or source.file_id:
        return Attachment(
            kind="file", data=source.file_data or source.file_url, file_id=source.file_id, name=source.filename
        )
    if part.type in _TEXT_TYPES:
        return require_field(part.text, f"{param_path}.text")
    if part.type in ("input_audio", "audio", "audio_url"):
        return Attachment("audio")
    if part.type == "refusal":
        return Attachment("refusal", part.refusal)
    raise make_unsupported_content_error(part.type or "", param_path)


def make_unsupported_content_error(content_type: str, param_path: str) -> Exception:
    return make_bad_request_error(
        f"Content of type {quote_text(content_type)} is not supported.", param_path, "unsupported_content"
    )
