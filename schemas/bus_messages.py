"""The messages that processes send each other. Any change requires a new `subjects.PROTOCOL_VERSION`."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.events import EngineFinishReason
from tokenbus.schemas.request import InferenceRequest, RequestParams, SamplingParams
from tokenbus.schemas.stored.items import Item, ToolType
from tokenbus.schemas.stored.tokens import SampledTokens, TokenizedText, TokenLogprobs, Usage

# Packed token ids are protobuf varints padded to this width, so they can be counted and sliced without decoding.
PACKED_ID_BYTES = 3

type Component = Literal["preprocess", "dispatch", "engine", "postprocess"]


class Attempt(msgspec.Struct, array_like=True, frozen=True, kw_only=True):
    """One try of a request, and the names of the processes that handle it."""

    attempt_id: str  # REQUEST_ID[-CHOICE].STEP.RETRY. It is also the engine's request id.
    serial: int  # The coordinator's sequence number for this attempt, used in LeaseRenewal.
    model_id: str
    coordinator: str
    preprocessor: str
    dispatcher: str
    postprocessor: str
    engine_url: str | None = None  # Set for a batch line: the engine on which its slot is reserved.
    traceparent: str | None = None  # The coordinator's span, in W3C format.
    is_suspect: bool = False  # The request may have caused a crash, so dispatch reports its AttemptProgress.
    # The retry of a non-streaming request reports its token ids as a stream does, so that the next retry resumes.
    sends_checkpoints: bool = False


class ResumeState(msgspec.Struct, omit_defaults=True, kw_only=True):
    """The output that the coordinator has received. A retry continues from here."""

    token_ids: list[int] = []
    logprobs: list[TokenLogprobs] = []
    sequence_number: int = 0  # Of the next server-sent event.
    prompt_usage: Usage | None = None  # None until the first OutputChunk has arrived.
    tokenizer_digest: str | None = None  # `token_ids` are valid only for a model with this ModelInfo.tokenizer_digest.


# Where the prompt ends: before optional reasoning, inside reasoning, after reasoning, or inside the answer.
type StartState = Literal["open", "reasoning", "answer", "continuation"]


class ParserConfig(msgspec.Struct, array_like=True, frozen=True):
    family: str | None
    reasoning_format: str | None
    start_state: StartState
    # The JSON types of each parameter, by tool name. None disables tool call parsing.
    parameter_types: dict[str, dict[str, list[str]]] | None = None
    allowed_tools: tuple[str, ...] | None = None
    parallel_tool_calls: bool = True
    is_json_output: bool = False
    # (tool type, namespace, name) by the name that the model writes, for all but plain functions.
    tool_identities: dict[str, tuple[ToolType, str | None, str]] = {}
    # The JSON Schemas that finished calls, by tool name, and a finished answer are validated against.
    strict_tool_schemas: dict[str, bytes] = {}
    strict_output_schema: bytes | None = None


class StructuredOutput(msgspec.Struct, array_like=True, frozen=True):
    kind: Literal["json_schema", "structural_tag"]
    source: str


class PostprocessParams(msgspec.Struct, array_like=True, frozen=True, kw_only=True):
    """Passed from preprocess to postprocess. Dispatch decodes it only for a ReattachRequest."""

    params: RequestParams
    resume_state: ResumeState
    parser_config: ParserConfig
    prompt_characters: int
    prompt: TokenizedText | None = None  # Set if `params.return_token_ids`.


class StreamHeader(msgspec.Struct, array_like=True, frozen=True):
    """Accompanies an attempt's first message to postprocess."""

    attempt: Attempt
    postprocess_params: bytes
    prompt_tokens: int
    cached_tokens: int


class FinalResponse(msgspec.Struct, array_like=True, frozen=True):
    """The parts of a finished response that are stored."""

    output: list[Item]
    body: bytes
    sampled_tokens: list[SampledTokens]


class _Message(msgspec.Struct, array_like=True, frozen=True):
    key: str  # The attempt id, unless noted. Messages with the same key are delivered in order.


class PreprocessRequest(_Message, frozen=True, tag=1):
    """Coordinator to preprocess."""

    attempt: Attempt
    request: InferenceRequest
    resume_state: ResumeState
    retention_s: float


class GenerateRequest(_Message, frozen=True, tag=2):
    """Preprocess to dispatch."""

    attempt: Attempt
    prompt: bytes  # Packed token ids, followed by the output of earlier attempts.
    sampling: SamplingParams
    structured_output: StructuredOutput | None
    images: list[str]
    stream: bool
    finish_reason: EngineFinishReason | None  # Set if earlier attempts generated all tokens: no engine is called.
    postprocess_params: bytes  # An encoded PostprocessParams.
    is_logit_bias_optional: bool = False  # The client sent no bias, so an engine that rejects one runs without it.


class EmbedRequest(_Message, frozen=True, tag=8):
    """Preprocess to dispatch."""

    attempt: Attempt
    prompt: bytes
    postprocess_params: bytes  # An encoded RequestParams.


class TokenChunk(_Message, frozen=True, tag=3):
    """Dispatch to postprocess."""

    index: int  # Consecutive from 0, so that the receiver detects a lost chunk.
    token_ids: list[int]
    finish_reason: EngineFinishReason | None
    header: StreamHeader | None  # Set on the first chunk.
    logprobs: Sequence[TokenLogprobs] = ()


class EmbedResult(_Message, frozen=True, tag=9):
    """Dispatch to postprocess."""

    header: StreamHeader
    vector: list[float]


class OutputChunk(_Message, frozen=True, tag=4):
    """Postprocess to the coordinator. Preprocess sends the only chunk of a request that needs no engine."""

    index: int = 0  # Consecutive from 0, so that the receiver detects a lost chunk.
    data: bytes = b""  # For the client.
    token_ids: list[int] = []  # Those that `data` adds.
    sequence_number: int = 0  # Of the first server-sent event after `data`.
    logprobs: Sequence[TokenLogprobs] = ()
    prompt_usage: Usage | None = None  # Set on the first chunk.
    usage: Usage | None = None  # Set on the last chunk.
    is_engine_running: bool = False  # A stop string ended the output, so the engine's request must be aborted.
    final_response: FinalResponse | None = None


class AttemptFailed(_Message, frozen=True, tag=5):
    """Any worker to the coordinator."""

    error: ErrorInfo
    crashed_component: Component | None = None  # Set if this attempt may have caused the crash.


class AttemptProgress(_Message, frozen=True, tag=13):
    """Dispatch to the coordinator, for a suspect attempt: once it waits for the engine, and at its first token."""

    has_token: bool


class AttemptCheck(_Message, frozen=True, tag=12):
    """Coordinator to dispatch, after the attempt's preprocessor is lost: fail the attempt unless it has arrived."""

    attempt: Attempt
    crashed_component: Component | None = None  # Returned in the AttemptFailed.


class ReattachRequest(_Message, frozen=True, tag=14):
    """Coordinator to dispatch: continue the engine call of `previous_attempt_id` as `attempt`.

    The other fields are those of the coordinator's ResumeState. It has only the count of the token ids, so that it is
    never a large message, which the LeaseRenewal that ends the previous attempt could overtake.
    """

    attempt: Attempt
    previous_attempt_id: str
    token_count: int
    sequence_number: int
    prompt_usage: Usage | None


class LeaseRenewal(_Message, frozen=True, tag=6):
    """Coordinator to workers: abort every attempt up to `latest_serial` that is not in `active_serials`.

    The key is the coordinator's name.
    """

    latest_serial: int
    active_serials: frozenset[int]


class McpRequest(_Message, frozen=True, tag=10):
    """Coordinator to tools. The key identifies the request."""

    coordinator: str
    session_id: str
    server_name: str  # The [TENANT:]LABEL of an --mcp-server.
    headers: dict[str, str]
    tool_name: str | None  # None lists the server's tools.
    arguments: str
    timeout_s: float
    traceparent: str | None


class McpSessionEnd(_Message, frozen=True, tag=20):
    """Coordinator to tools. The key is the `session_id` of earlier McpRequests."""


class McpResult(_Message, frozen=True, tag=11):
    """Tools to the coordinator, with the key of the McpRequest."""

    output: str | None = None
    error: str | None = None


class LargeMessageRef(_Message, frozen=True, tag=7):
    """Replaces a message that exceeds the broker's payload limit. The receiver pulls that message from `sender`."""

    sender: str
    id: int
    size: int


type BusMessage = (
    PreprocessRequest
    | GenerateRequest
    | EmbedRequest
    | TokenChunk
    | EmbedResult
    | OutputChunk
    | AttemptFailed
    | AttemptProgress
    | AttemptCheck
    | ReattachRequest
    | LeaseRenewal
    | McpRequest
    | McpSessionEnd
    | McpResult
    | LargeMessageRef
)
