"""Maps token ids to bytes. Decoding from these takes linear time, and does not depend on the chunking."""

import re

from tokenizers import CompiledTokenizer

from tokenbus.schemas.errors import ApiError

_BYTE_FALLBACK_PATTERN = re.compile(r"<0x([0-9A-F]{2})>")
_MAX_TOKEN_ID = 2**32 - 1
_REPLACEMENT_CHARACTER = "\ufffd"
# Byte-level BPE vocabularies write a printable byte as itself, and the others as consecutive characters from U+0100.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE_BYTES = sorted(set(range(256)) - set(_PRINTABLE_BYTES))
_FIRST_SUBSTITUTE_CODE_POINT = 0x100
_BYTES_BY_CHARACTER = {
    **{chr(byte): byte for byte in _PRINTABLE_BYTES},
    **{chr(_FIRST_SUBSTITUTE_CODE_POINT + index): byte for index, byte in enumerate(_UNPRINTABLE_BYTES)},
}


class TokenBytesCache(dict[int, bytes]):
    """Bytes by token id, computed on first access. Special tokens map to empty bytes, and unknown ids raise."""

    def __init__(self, tokenizer: CompiledTokenizer) -> None:
        self._tokenizer = tokenizer
        # Some decoders strip a leading space, so each token is decoded after a one-letter prefix.
        self._prefix_ids = tokenizer.encode("a", add_special_tokens=False).ids
        self._prefix_length = len(tokenizer.decode(self._prefix_ids))

    def is_in_vocabulary(self, token_id: int) -> bool:
        return 0 <= token_id <= _MAX_TOKEN_ID and self._tokenizer.id_to_token(token_id) is not None

    def __missing__(self, token_id: int) -> bytes:
        if not self.is_in_vocabulary(token_id):
            message = f"The engine sent the token id {token_id}, which is not in the model's vocabulary."
            raise ApiError(502, "engine_error", message)
        text = self._tokenizer.decode([*self._prefix_ids, token_id])[self._prefix_length :]
        self[token_id] = self._decode_vocabulary_entry(token_id) if _REPLACEMENT_CHARACTER in text else text.encode()
        return self[token_id]

    def _decode_vocabulary_entry(self, token_id: int) -> bytes:
        """Return the bytes of a token that is not valid UTF-8 by itself, such as part of a multibyte character."""
        token = self._tokenizer.id_to_token(token_id) or ""
        if match := _BYTE_FALLBACK_PATTERN.fullmatch(token):
            return bytes.fromhex(match[1])
        if _BYTES_BY_CHARACTER.keys() >= set(token):
            return bytes(_BYTES_BY_CHARACTER[character] for character in token)
        return token.encode()
