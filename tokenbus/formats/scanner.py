"""The input buffer of the incremental parsers.

Parsers are generators that call the scanner with `yield from`. A scanner method yields when it needs more input, so
a parser is written as if all of the text were available.
"""

import re
from collections.abc import Callable, Generator

from tokenbus.formats.string_matcher import StringMatcher

# Yields to wait for input, and returns a T.
type ParseCoroutine[T] = Generator[None, None, T]
type TextCallback = Callable[[str], None]

_NON_WHITESPACE = re.compile(r"\S")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.offset = 0  # Of the first unconsumed character in `text`.
        self.has_ended = False  # No more text will be appended.
        self.is_truncated = False  # The text ended at the output token limit.

    def append_text(self, text: str) -> None:
        """Append `text` to the buffer, and discard the consumed text."""
        self.text = self.text[self.offset :] + text
        self.offset = 0

    def push_back_text(self, text: str) -> None:
        """Make `text` the next input to be read."""
        if self.text.endswith(text, 0, self.offset):
            self.offset -= len(text)
        else:
            self.text = text + self.text[self.offset :]
            self.offset = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether the input has ended and all of it is consumed."""
        return self.has_ended and self.offset == len(self.text)

    def read_whitespace(self) -> ParseCoroutine[str]:
        """Consume and return the whitespace before the next other character or the end of the input."""
        chunks = []
        while True:
            match = _NON_WHITESPACE.search(self.text, self.offset)
            end_offset = match.start() if match else len(self.text)
            chunks.append(self.text[self.offset : end_offset])
            self.offset = end_offset
            if match or self.has_ended:
                return "".join(chunks)
            yield

    def peek_match(self, matcher: StringMatcher) -> ParseCoroutine[str]:
        """Return the pattern of `matcher` at the current offset without consuming it, or "" if none matches."""
        while not self.has_ended and matcher.has_partial_match_at(self.text, self.offset):
            yield
        match = matcher.match(self.text, self.offset)
        return match[0] if match else ""

    def consume_match(self, matcher: StringMatcher) -> ParseCoroutine[str]:
        """Consume and return the pattern of `matcher` at the current offset, or return "" if none matches."""
        pattern = yield from self.peek_match(matcher)
        self.offset += len(pattern)
        return pattern

    def collect_until(self, matcher: StringMatcher) -> ParseCoroutine[tuple[str, str | None]]:
        """Like `read_until`, but return both the text before the pattern and the pattern."""
        chunks: list[str] = []
        pattern = yield from self.read_until(matcher, chunks.append)
        return "".join(chunks), pattern

    def read_until(self, matcher: StringMatcher, on_text: TextCallback) -> ParseCoroutine[str | None]:
        """Stream the text before the next pattern of `matcher` to `on_text`, then consume and return the pattern.

        Return None if the input ends without a match.
        """
        while True:
            match = matcher.search(self.text, self.offset)
            partial_offset = len(self.text) if self.has_ended else matcher.find_partial_match(self.text, self.offset)
            # The next chunk may complete an earlier or longer pattern.
            if match and match.start() >= partial_offset:
                match = None
            end_offset = match.start() if match else partial_offset
            if end_offset > self.offset:
                on_text(self.text[self.offset : end_offset])
            self.offset = match.end() if match else end_offset
            if match or self.has_ended:
                return match[0] if match else None
            yield
