"""What a cancellation and a compaction keep, and which requests count as retries."""

import pytest

from tokenbus.apis.registry import create_encoder
from tokenbus.apis.responses.decoder import decode_request
from tokenbus.apis.responses.interruption import PartialOutput
from tokenbus.schemas.agent import RequestIdentity
from tokenbus.schemas.events import OutputPart
from tokenbus.schemas.stored.items import Attachment, Compaction, Message, Reasoning, ToolCallItem, ToolResultItem
from tokenbus.schemas.stored.journals import McpCallMarker
from tokenbus.service.compaction import get_question_attachments
from tokenbus.service.mcp_call_guard import is_other_attempt

IMAGE = Attachment("image", file_id="file-1")
QUESTION = Message("user", ["What is this?", IMAGE])
TOOL_STEP = [ToolCallItem("call_1", "find", "{}"), ToolResultItem("call_1", "Oak.")]


def test_open_tool_call_is_returned_as_incomplete_and_omitted_from_history():
    encoder = create_encoder(decode_request(b'{"model": "m", "input": "Hi"}', "tenant").params)
    output = PartialOutput()
    reasoning = OutputPart(0, "reasoning")
    encoder.start_part(reasoning)
    encoder.write_delta(reasoning, "Hm.", [])
    output.add_events(encoder.drain_buffer())
    assert output.is_in_reasoning
    assert output.encode_items()[0]["content"][0]["text"] == "Hm."
    reasoning.text_chunks.append("Hm.")
    encoder.end_part(reasoning)
    call = OutputPart(1, "call", name="find", call_id="call_1")
    encoder.start_part(call)
    encoder.write_delta(call, '{"q":', [])
    output.add_events(encoder.drain_buffer())
    call_item = output.encode_items()[1]
    assert (call_item["status"], call_item["arguments"]) == ("incomplete", '{"q":')
    assert [(type(item), item.content) for item in output.get_history_items()] == [(Reasoning, "Hm.")]


@pytest.mark.parametrize(
    ("items", "expected_attachments"),
    [
        ([QUESTION, Message("user", "Be brief.")], [IMAGE]),
        ([QUESTION, *TOOL_STEP], [IMAGE]),
        ([QUESTION, Compaction("Summary", attachments=[IMAGE]), *TOOL_STEP], [IMAGE]),
        ([QUESTION, Message("assistant", "An oak."), Message("user", "Thanks.")], []),
        ([Compaction("Summary", attachments=[IMAGE]), Message("user", "Thanks.")], []),
    ],
)
def test_compaction_keeps_attachments_of_current_question_only(items, expected_attachments):
    assert get_question_attachments(items) == expected_attachments


@pytest.mark.parametrize(
    ("answered_at", "is_retry", "has_idempotency_key", "expected"),
    [
        (None, False, False, False),
        (None, True, False, True),
        (990, True, False, True),
        (500, True, False, False),
        (500, False, True, True),
    ],
)
def test_marker_matches_only_retries_within_window(answered_at, is_retry, has_idempotency_key, expected):
    marker = McpCallMarker(response_id="resp_1", answered_at=answered_at)
    identity = RequestIdentity(digest="digest", has_idempotency_key=has_idempotency_key, is_retry=is_retry)
    assert is_other_attempt(marker, "resp_2", identity, now=1000) == expected
    assert not is_other_attempt(marker, "resp_1", identity, now=1000)
