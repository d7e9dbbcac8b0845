"""Distinguishes a marker token, such as `<tool_call>`, from ordinary tokens that decode to the same text.

In the parser's input each marker token is a sentinel: one lone surrogate, which decoded UTF-8 never contains.
"""

from collections.abc import Iterator
from dataclasses import astuple

from tokenbus.formats.families import ModelFamily, ReasoningFormat
from tokenbus.formats.string_matcher import StringMatcher

_FIRST_SURROGATE = 0xD800
_MIN_MARKER_LENGTH = 3


def is_marker_shaped(token: str) -> bool:
    """Return whether the added token `token` can be a marker. Added whitespace and plain words are ordinary text."""
    stripped_token = token.strip()
    return len(stripped_token) >= _MIN_MARKER_LENGTH and not stripped_token.isalnum()


class Markers:
    """Assigns a sentinel to each of `added_tokens` that occurs in a literal of `family` or `reasoning_format`."""

    def __init__(
        self, family: ModelFamily | None, reasoning_format: ReasoningFormat | None, added_tokens: dict[int, str]
    ) -> None:
        field_values = [astuple(definition) for definition in (family, reasoning_format) if definition]
        literals = "\0".join(_iterate_strings(field_values))
        marker_ids = [
            token_id for token_id, token in added_tokens.items() if token in literals and is_marker_shaped(token)
        ]
        # Longest first, so that `encode_sentinels` never replaces a token inside a longer one.
        marker_ids.sort(key=lambda token_id: len(added_tokens[token_id]), reverse=True)
        self.sentinels_by_id = {token_id: chr(_FIRST_SURROGATE + index) for index, token_id in enumerate(marker_ids)}
        self.token_ids_by_sentinel = {sentinel: token_id for token_id, sentinel in self.sentinels_by_id.items()}
        # Token texts by the sentinel's code point: a table for `str.translate`.
        self.tokens_by_code_point = {
            ord(sentinel): added_tokens[token_id] for token_id, sentinel in self.sentinels_by_id.items()
        }

    def encode_sentinels(self, text: str) -> str:
        """Replace each marker token in `text` with its sentinel."""
        for code_point, token in self.tokens_by_code_point.items():
            text = text.replace(token, chr(code_point))
        return text

    def decode_sentinels(self, text: str) -> str:
        """Replace each sentinel in `text` with its token's text."""
        return text if text.isascii() else text.translate(self.tokens_by_code_point)

    def get_token_text(self, token_id: int) -> str:
        """Return the text of the marker token `token_id`."""
        return self.tokens_by_code_point[ord(self.sentinels_by_id[token_id])]

    def encode_marker(self, marker: str) -> str:
        """Return `marker` as the parser matches it: with sentinels, and without outer whitespace, which models vary."""
        return self.encode_sentinels(marker.strip())

    def create_matcher(self, *markers: str) -> StringMatcher:
        """Return a matcher for the encoded `markers`, ignoring blank ones."""
        return StringMatcher({self.encode_marker(marker) for marker in markers} - {""})


def _iterate_strings(value: object) -> Iterator[str]:
    """Yield every string in `value`, which may be nested tuples and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple | list):
        for element in value:
            yield from _iterate_strings(element)
