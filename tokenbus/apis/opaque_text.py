"""Text that a client sends back in later requests without displaying it. It is base64, not encrypted."""

import base64
import contextlib

_OPAQUE_PREFIX = "tokenbus1:"


def encode_opaque(text: str) -> str:
    return _OPAQUE_PREFIX + base64.b64encode(text.encode()).decode()


def decode_opaque(opaque_text: str | None) -> str | None:
    """Return the text in `opaque_text`, or None if `encode_opaque` did not produce it."""
    with contextlib.suppress(ValueError):
        if opaque_text and opaque_text.startswith(_OPAQUE_PREFIX):
            return base64.b64decode(opaque_text[len(_OPAQUE_PREFIX) :]).decode()
    return None
