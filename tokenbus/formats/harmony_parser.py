"""Parses Harmony output: a list of messages, each with a header that names its channel and recipient."""

import re

from tokenbus.formats.compiled_format import HarmonyMarkers
from tokenbus.formats.parser_output import ParserOutput
from tokenbus.formats.scanner import ParseCoroutine, Scanner

_RECIPIENT_PATTERN = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_CHANNEL_PATTERN = re.compile(r"<\|channel\|>\s*(\w+)")


def parse_harmony_messages(
    scanner: Scanner, harmony: HarmonyMarkers, output: ParserOutput, *, starts_in_answer: bool, parses_calls: bool
) -> ParseCoroutine[None]:
    """Parse all input into `output`. Unless `parses_calls` is set, a message to a tool is treated as text."""
    if starts_in_answer:
        terminator = yield from scanner.read_until(harmony.body_terminators, output.write_text)
        scanner.push_back_text(terminator or "")
    while not scanner.is_exhausted:
        header, terminator = yield from scanner.collect_until(harmony.header_terminators)
        header = harmony.markers.decode_sentinels(header)
        if terminator != harmony.body_open:
            # A header without a body is skipped. Output without any header is the answer.
            if "<|" not in header:
                output.write_text(header)
            continue
        recipient_match = _RECIPIENT_PATTERN.search(header)
        channel_match = _CHANNEL_PATTERN.search(header)
        if recipient_match and parses_calls:
            output.start_call(recipient_match[1])
            terminator = yield from _parse_call_body(scanner, harmony, output)
        else:
            output.start_message(in_reasoning=channel_match is not None and channel_match[1] == "analysis")
            terminator = yield from scanner.read_until(harmony.body_terminators, output.write_text)
        if terminator == harmony.channel_open:
            scanner.push_back_text(terminator)


def _parse_call_body(scanner: Scanner, harmony: HarmonyMarkers, output: ParserOutput) -> ParseCoroutine[str | None]:
    """Write the message body as the call's arguments, or `{}` if it is empty. Return the body's terminator."""
    yield from scanner.read_whitespace()
    has_ended_normally = scanner.is_exhausted and not scanner.is_truncated
    if has_ended_normally or (yield from scanner.peek_match(harmony.body_terminators)):
        output.write_arguments("{}")
    terminator = yield from scanner.read_until(harmony.body_terminators, output.write_arguments)
    if terminator:
        output.end_call()
    return terminator
