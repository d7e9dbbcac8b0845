"""Escapes client text, so that it is neither tokenized as control tokens nor matched as a marker by a template.

Escape sequences are inserted before rendering and removed during tokenization.
"""

import re
from collections.abc import Iterable
from itertools import groupby
from secrets import randbelow
from typing import cast

_PREFIX_DIGITS = 20
_CODE_POINT_DIGITS = 7


class ControlTokenEscaper:
    """Replaces the first character of each control string with a random prefix and the character's code point."""

    def __init__(self, control_strings: Iterable[str]) -> None:
        sorted_strings = sorted(set(control_strings))
        # No template filter changes digits, not even `upper`. The prefix is random so that clients cannot forge it.
        self._escape_prefix = f"{randbelow(10**_PREFIX_DIGITS):0{_PREFIX_DIGITS}}"
        self._escape_pattern = re.compile(f"{self._escape_prefix}([0-9]{{{_CODE_POINT_DIGITS}}})")
        # One pattern per first character: the regex engine scans quickly for a literal, but not for a character set.
        self._patterns = [
            (first_character, re.compile(build_trie_pattern(list(group))))
            for first_character, group in groupby(sorted_strings, lambda string: string[0])
        ]
        self._partial_matches = {string[:length] for string in sorted_strings for length in range(1, len(string))}
        self._max_string_length = max(map(len, sorted_strings), default=1)

    def escape_text(self, text: str) -> str:
        """Escape each control string in `text`, and a partial match at its end, which the next text could complete."""
        for first_character, pattern in self._patterns:
            if first_character in text:
                text = pattern.sub(self._escape_match, text)
                stripped_text = text.rstrip()
                index = stripped_text.rfind(first_character, -self._max_string_length)
                if index >= 0 and stripped_text[index:] in self._partial_matches:
                    text = text[:index] + self._escape_character(first_character) + text[index + 1 :]
        return text

    def escape_json[T](self, value: T) -> T:
        """Return a copy of the decoded JSON `value` with all keys and strings escaped."""
        if isinstance(value, str):
            return cast(T, self.escape_text(value))
        if isinstance(value, dict):
            return cast(T, {self.escape_text(key): self.escape_json(member) for key, member in value.items()})
        if isinstance(value, list):
            return cast(T, [self.escape_json(member) for member in value])
        return value

    def has_escapes(self, text: str) -> bool:
        return self._escape_prefix in text

    def unescape_text(self, text: str) -> str:
        return self._escape_pattern.sub(lambda match: chr(int(match[1])), text)

    def _escape_match(self, match: re.Match[str]) -> str:
        # The remainder may contain another control string, such as </think> in <|x</think>.
        return self._escape_character(match[0][0]) + self.escape_text(match[0][1:])

    def _escape_character(self, character: str) -> str:
        return self._escape_prefix + str(ord(character)).zfill(_CODE_POINT_DIGITS)


def find_common_prefix(first: str, second: str) -> str:
    for index, (first_character, second_character) in enumerate(zip(first, second, strict=False)):
        if first_character != second_character:
            return first[:index]
    return min(first, second, key=len)


def build_trie_pattern(sorted_strings: list[str]) -> str:
    """Return a regex for the longest of `sorted_strings`. It is a trie, so match time is independent of their count."""
    prefix = find_common_prefix(sorted_strings[0], sorted_strings[-1])  # All strings between these two share it.
    suffixes = [string[len(prefix) :] for string in sorted_strings]
    suffix_groups = groupby(filter(None, suffixes), lambda suffix: suffix[0])
    alternatives = [build_trie_pattern(list(group)) for _, group in suffix_groups]
    if not alternatives:
        return re.escape(prefix)
    quantifier = "?" if "" in suffixes else ""
    return f"{re.escape(prefix)}(?:{'|'.join(alternatives)}){quantifier}"
