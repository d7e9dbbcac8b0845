"""Formatting and parsing of server-sent events."""

import json
import random

from tokenbus.apis.sse import DONE_EVENT, KEEP_ALIVE_COMMENT, format_event, parse_events

TEXT_FRAGMENTS = ["\n", "\r", "data: ", "event: x", '"sequence_number":9', "%b", "é", "\u2028", "[DONE]"]


def test_parse_events_round_trips_and_renumbers_events_with_arbitrary_text():
    rng = random.Random(1)
    for _ in range(200):
        payloads = [
            {"sequence_number": index, "delta": "".join(rng.choices(TEXT_FRAGMENTS, k=5))} for index in range(3)
        ]
        encoded_payloads = [json.dumps(payload, separators=(",", ":"), ensure_ascii=False) for payload in payloads]
        stream = b"".join(format_event(payload.encode(), b"delta") for payload in encoded_payloads) + DONE_EVENT
        events = list(parse_events(KEEP_ALIVE_COMMENT + stream))
        assert b"".join(event.encode() for event in events) == stream
        assert [event.sequence_number for event in events] == [0, 1, 2, None]
        assert json.loads(events[0].replace_sequence_number(42).data) == payloads[0] | {"sequence_number": 42}
