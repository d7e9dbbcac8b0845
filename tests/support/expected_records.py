"""One value of each stored type, with every field set to a value that is not its default."""

from tokenbus.schemas.stored.base import ValueHeader
from tokenbus.schemas.stored.batches import (
    Batch,
    BatchCounts,
    BatchLine,
    LineError,
    LineResult,
    PartitionState,
    ShardEntry,
    StoredFile,
)
from tokenbus.schemas.stored.items import (
    AdditionalTools,
    ApprovalRequest,
    ApprovalResponse,
    Attachment,
    Compaction,
    ItemReference,
    Message,
    Reasoning,
    Tool,
    ToolCallItem,
    ToolResultItem,
)
from tokenbus.schemas.stored.jobs import BackgroundJob, ShardJob, ValidationJob
from tokenbus.schemas.stored.journals import (
    EventsEntry,
    McpCallMarker,
    SettledRequest,
    StepEntry,
    StoredGeneration,
    StoredMcpResult,
    StoredPart,
)
from tokenbus.schemas.stored.responses import Conversation, ConversationTail, StoredResponse, StoredTurn
from tokenbus.schemas.stored.tokens import Logprob, SampledTokens, TokenizedText, TokenLogprobs, Usage

USAGE = Usage(input_tokens=11, cached_tokens=12, output_tokens=13, reasoning_tokens=14)
TOOL = Tool(
    name="shop__price",
    description="Get a price",
    parameters=b'{"type":"object"}',
    strict=True,
    deferred=True,
    tool_type="custom",
    namespace="shop",
)
ATTACHMENT = Attachment(kind="file", data="aGk=", file_id="file-1", name="a.txt")
INPUT_ITEMS = [
    Message(id="msg_1", role="user", content=["Read this", ATTACHMENT], name="ada"),
    ToolResultItem(id="fco_1", call_id="call_1", content="42", tool_type="tool_search", tools=(TOOL,), has_failed=True),
    AdditionalTools(id="item_1", tools=(TOOL,)),
    ItemReference(id="msg_2"),
    ApprovalResponse(id="item_2", request_id="mcpr_1", approved=True, reason="safe"),
]
OUTPUT_ITEMS = [
    Reasoning(id="rs_1", content="Think"),
    ToolCallItem(
        id="mcp_1",
        call_id="call_2",
        name="price",
        arguments="{}",
        tool_type="mcp",
        namespace="shop",
        required_approval=True,
    ),
    ApprovalRequest(id="mcpr_1", server="shop", name="buy", arguments='{"count":1}'),
    Compaction(id="cmp_1", summary="Summary"),
]
SAMPLED_TOKENS = SampledTokens(ids=[21, 22], tokenizer_digest="digest", prompt_characters=23)
TURN = StoredTurn(
    id="resp_1",
    created=31.5,
    parent_id="resp_0",
    conversation_id="conv_1",
    input=INPUT_ITEMS,
    output=OUTPUT_ITEMS,
    sampled_tokens=[SAMPLED_TOKENS],
    status="queued",
)
RESPONSE = StoredResponse(
    id="resp_2",
    created=32.5,
    parent_id="resp_1",
    conversation_id="conv_2",
    input=INPUT_ITEMS[:1],
    output=OUTPUT_ITEMS[:1],
    sampled_tokens=[SAMPLED_TOKENS],
    status="done",
    body=b'{"id":"resp_2",\0}',
    echo_digest="echo-digest",
    has_failed=True,
)
FILE = StoredFile(
    id="file-1", name="in.jsonl", purpose="batch", media_type="application/jsonl", size=41, created=42, expires=43
)
COUNTS = BatchCounts(result_counts={"succeeded": 51, "errored": 52, "canceled": 53, "expired": 54}, usage=USAGE)
BATCH = Batch(
    id="batch_1",
    endpoint="/v1/responses",
    input_file_id="file-1",
    completion_window="24h",
    created=61,
    expires=62,
    output_retention_s=63,
    metadata={"team": "a"},
    known_models=["acme/a"],
    status="finalizing",
    status_timestamps={"in_progress": 64, "finalizing": 65},
    errors=[LineError(code="invalid_json_line", message="Bad line", line=66, param="body")],
    model="acme/b",
    line_count=67,
    shard_count=68,
    partition_count=69,
    counts=COUNTS,
    output_file=FILE,
    error_file=StoredFile(
        id="file-2",
        name="errors.jsonl",
        purpose="batch_output",
        media_type="text/plain",
        size=44,
        created=45,
        expires=46,
    ),
)
TOP_LOGPROB = Logprob(id=72, data=b"b", logprob=-0.25, top_logprobs=[])
GENERATION_RESULT = StoredGeneration(
    parts=[
        StoredPart(
            index=71,
            kind="call",
            name="price",
            call_id="call_3",
            tool_type="mcp",
            namespace="shop",
            text_chunks=["{", "}"],
            logprobs=[Logprob(id=73, data=b"a", logprob=-0.5, top_logprobs=[TOP_LOGPROB])],
            is_truncated=True,
            prebuilt_item={"type": "mcp_call"},
        )
    ],
    finish_reason="stop_string",
    usage=USAGE,
    stop_string="END",
    sampled_tokens=SAMPLED_TOKENS,
    model_calls=[(TokenizedText(text="in", ids=[74]), TokenizedText(text="out", ids=[75]))],
)

# The keys are the names of the fixture files.
EXPECTED_RECORDS = {
    "value_header": ValueHeader(write_id="a1b2", written_at=81.5, chunk_count=82, data=b"first chunk"),
    "turn": TURN,
    "response": RESPONSE,
    "conversation": Conversation(
        id="conv_1", created=83, last_used_at=84.5, metadata={"topic": "x"}, turn_keys=["resp_1", "resp_2-ab"]
    ),
    "file": FILE,
    "batch": BATCH,
    "batch_line": BatchLine(number=85, custom_id="first", body=b'{"input":"Hi"}'),
    "partition": PartitionState(shard_index=86, counts=COUNTS, is_done=True),
    "shard_entry": ShardEntry(
        results=[LineResult(number=87, status=200, body=b"{}", usage=USAGE)], isolated_line_number=88
    ),
    "events_entry": EventsEntry(
        data=b"event: x\ndata: {}\n\n",
        sequence_number=91,
        token_ids=[92],
        logprobs=[TokenLogprobs(logprob=-1.5, top=[(93, -0.75)])],
        prompt_usage=USAGE,
        response=RESPONSE,
    ),
    "step_entry": StepEntry(
        model_call=GENERATION_RESULT, mcp_result=StoredMcpResult(key="key", output="42", error="failed")
    ),
    "background_job": BackgroundJob(tenant="team", id="resp_2"),
    "validation_job": ValidationJob(tenant="team", id="batch_1", batch=BATCH),
    "shard_job": ShardJob(tenant="team", id="batch_1", shard_index=94, counts=COUNTS),
}

# Fields and types that were added after storage format version 1, as (record, its untyped wire value).
NEWER_RECORDS = [
    (ConversationTail(turn_count=3, last_used_at=4.5), {"turns": 3, "used": 4.5}),
    (
        StoredTurn(id="resp_1", created=1.5, parent_id=None, conversation_turn_count=2),
        {"id": "resp_1", "created": 1.5, "parent": None, "thread_turns": 2},
    ),
    (
        StoredResponse(id="resp_1", created=1.5, parent_id=None, conversation_turn_count=2, body=b""),
        {"id": "resp_1", "created": 1.5, "parent": None, "thread_turns": 2, "body": b""},
    ),
    (
        StoredFile(
            id="f", name="n", purpose="vision", media_type="m", size=1, created=2, expires=3, is_expiry_requested=True
        ),
        {
            "id": "f",
            "name": "n",
            "purpose": "vision",
            "media_type": "m",
            "size": 1,
            "created": 2,
            "expires": 3,
            "is_expiry_requested": True,
        },
    ),
    (
        EventsEntry(
            data=b"",
            sequence_number=2,
            settled_request=SettledRequest(
                model="acme/a", default_sampling={"top_k": 5}, mcp_server_names={"a": "t:b"}
            ),
            tokenizer_digest="digest",
            is_draft=True,
        ),
        {
            "data": b"",
            "next_event": 2,
            "settled_request": {"model": "acme/a", "default_sampling": {"top_k": 5}, "mcp_server_names": {"a": "t:b"}},
            "tokenizer_digest": "digest",
            "is_draft": True,
        },
    ),
    (McpCallMarker(response_id="resp_1", answered_at=1.5), {"response_id": "resp_1", "answered_at": 1.5}),
    (
        StoredResponse(id="resp_1", created=1.5, parent_id=None, body=b"{}", event_frames=[b"frame"]),
        {"id": "resp_1", "created": 1.5, "parent": None, "body": b"{}", "event_frames": [b"frame"]},
    ),
    (
        Compaction("Summary", attachments=[Attachment("image", file_id="file-1")]),
        {"type": "compaction", "summary": "Summary", "attachments": [{"kind": "image", "file_id": "file-1"}]},
    ),
    (
        ValueHeader(write_id="a1b2", written_at=81.5, chunk_count=1, data=b"", previous_revision=7),
        {"write": "a1b2", "written": 81.5, "chunks": 1, "data": b"", "previous": 7},
    ),
]
