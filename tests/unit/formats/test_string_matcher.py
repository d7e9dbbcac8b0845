"""Searching a stream of text chunks for several patterns."""

import random

from tokenbus.formats.scanner import Scanner
from tokenbus.formats.string_matcher import StringMatcher


def split_at_patterns(chunks, matcher):
    """Return the text of `chunks` as a list that alternates between unmatched text and matched patterns."""
    scanner = Scanner()
    segments = [""]

    def append_text(text):
        segments[-1] += text

    def scan_patterns():
        while pattern := (yield from scanner.read_until(matcher, append_text)):
            segments.extend([pattern, ""])

    coroutine = scan_patterns()
    for chunk in chunks:
        scanner.append_text(chunk)
        next(coroutine)
    scanner.has_ended = True
    next(coroutine, None)
    return segments


def test_matcher_prefers_earliest_then_longest_pattern():
    assert split_at_patterns("xabcbx", StringMatcher(["b", "ab", "abc"])) == ["x", "abc", "", "b", "x"]


def test_scanner_finds_same_patterns_and_keeps_all_text_for_any_chunking():
    rng = random.Random(1)
    for _ in range(2000):
        matcher = StringMatcher("".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(3))
        chunks = ["".join(rng.choices("abc", k=rng.randint(0, 4))) for _ in range(8)]
        expected = split_at_patterns(["".join(chunks)], matcher)
        assert split_at_patterns(chunks, matcher) == expected
        assert "".join(expected) == "".join(chunks)
