"""The `encrypted_content` of a compaction item: its opaque summary, and then any attachments."""

import msgspec

from tokenbus.apis.opaque_text import decode_opaque, encode_opaque
from tokenbus.schemas.stored.items import Attachment, Compaction

_SEPARATOR = "."  # Not in the base64 alphabet.


def encode_compaction_content(compaction: Compaction) -> str:
    content = encode_opaque(compaction.summary)
    if compaction.attachments:
        content += _SEPARATOR + encode_opaque(msgspec.json.encode(compaction.attachments).decode())
    return content


def decode_compaction_content(content: str | None, item_id: str | None) -> Compaction | None:
    """Return None if `encode_compaction_content` did not produce `content`."""
    opaque_summary, separator, opaque_attachments = (content or "").partition(_SEPARATOR)
    summary = decode_opaque(opaque_summary)
    attachments_json = decode_opaque(opaque_attachments) if separator else "[]"
    if summary is None or attachments_json is None:
        return None
    try:
        attachments = msgspec.json.decode(attachments_json, type=list[Attachment])
    except msgspec.DecodeError, RecursionError:
        return None
    return Compaction(summary, attachments=attachments, id=item_id)
