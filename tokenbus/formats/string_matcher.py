"""Finds literal strings in text that arrives in chunks."""

import re
from collections.abc import Iterable

_NEVER_MATCHING_REGEX = r"(?!)"


class StringMatcher:
    """Matches any of `patterns`. The earliest match wins, and the longest among those at one offset.

    `search` and `match` are those of `re.Pattern`. A partial match is a suffix of the text that is a proper prefix of
    a pattern, so that the next chunk may complete it.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = sorted(patterns, key=len, reverse=True)
        regex = re.compile("|".join(map(re.escape, self._patterns)) or _NEVER_MATCHING_REGEX)
        self.search = regex.search
        self.match = regex.match
        self._first_characters = {pattern[0] for pattern in self._patterns if len(pattern) > 1}
        self._max_pattern_length = len(self._patterns[0]) if self._patterns else 0

    def find_partial_match(self, text: str, start: int = 0) -> int:
        """Return the offset of the earliest partial match in `text[start:]`, or `len(text)` if there is none."""
        earliest_offset = len(text)
        for character in self._first_characters:
            offset = text.find(character, max(start, len(text) - self._max_pattern_length + 1), earliest_offset)
            while offset >= 0 and not self._is_pattern_prefix(text[offset:]):
                offset = text.find(character, offset + 1, earliest_offset)
            if offset >= 0:
                earliest_offset = offset
        return earliest_offset

    def has_partial_match_at(self, text: str, offset: int) -> bool:
        """Return whether `text[offset:]` is a proper prefix of a pattern."""
        return len(text) - offset < self._max_pattern_length and self._is_pattern_prefix(text[offset:])

    def _is_pattern_prefix(self, suffix: str) -> bool:
        return any(len(pattern) > len(suffix) and pattern.startswith(suffix) for pattern in self._patterns)


EMPTY_MATCHER = StringMatcher([])
