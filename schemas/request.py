"""The API-neutral request, into which every API is decoded."""

from typing import Literal, get_args

import msgspec
from msgspec.structs import replace

from tokenbus.schemas.agent import AgentOptions
from tokenbus.schemas.encoder_options import EncoderOptions
from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.stored.items import Item, Tool
from tokenbus.schemas.stored.tokens import SampledTokens

DEFAULT_TENANT = "default"
# In the schema of a custom tool's `input`: an object with the `syntax` and `definition` of its grammar.
INPUT_GRAMMAR_KEYWORD = "x-tokenbus-grammar"
MAX_OVERFLOW_RETRIES = 7  # Each doubles the tokens that an image is assumed to take.

type ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
REASONING_EFFORTS: tuple[str, ...] = get_args(ReasoningEffort.__value__)


class SamplingParams(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """None selects the engine's default."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop_token_ids: tuple[int, ...] | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None  # The number of top logprobs per token. None disables logprobs.

    def apply_defaults(self, defaults: dict[str, float]) -> SamplingParams:
        """Return a copy in which each unset field has its value from `defaults`."""
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **missing) if missing else self

    def get_stop_ids(self, eos_ids: tuple[int, ...]) -> tuple[int, ...]:
        """Return the token ids that end the generation, given the model's `eos_ids`."""
        return (() if self.ignore_eos else eos_ids) + (self.stop_token_ids or ())


class RequestParams(msgspec.Struct, frozen=True, array_like=True, kw_only=True):
    """All of a request except its input: how to generate, and how to encode the response."""

    id: str
    tenant: str
    created: float
    model: str
    encoder_options: EncoderOptions  # Selects the API in whose format the response is encoded.
    sampling: SamplingParams = SamplingParams()
    stop: list[str] = []
    stream: bool = False
    store: bool = False
    choice_index: int = 0  # The index among the `child_count` requests of one API call.
    child_count: int = 1
    model_call_number: int = 0  # In an agent loop, from 1. It makes tool call ids unique across the loop's steps.
    include_final_response: bool = False  # The last OutputChunk carries what is needed to store the response.
    return_token_ids: bool = False  # The response lists the token ids of each prompt and output.


class ToolChoice(msgspec.Struct, frozen=True, array_like=True):
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None  # The tools that may be called. None allows all.
    parallel: bool = True


class ChatInput(msgspec.Struct, frozen=True, tag="chat", omit_defaults=True):
    """Input that is rendered with the model's chat template."""

    items: list[Item]
    instructions: str | None = None
    previous_response_id: str | None = None
    template_options: bytes = b"{}"  # Kept as JSON, whose integers can exceed MessagePack's range.
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    output_schema: bytes | None = None
    is_output_strict: bool = False  # The finished answer is validated against `output_schema`, if set.
    reasoning_effort: ReasoningEffort | None = None
    enable_thinking: bool | None = None
    prefill: str = ""  # The start of the assistant's answer, which the model continues.
    # Drop the oldest items if the prompt exceeds the context, or already if it leaves too little for the output.
    truncation: Literal["on_overflow", "for_output"] | None = None
    overflow_count: int = 0  # How often an engine has rejected the truncated prompt as too long.
    conversation_id: str | None = None
    conversation_turn_count: int | None = None  # The history is this many of its first turns. None selects all.
    sampled_tokens: list[SampledTokens] = []  # Of the model calls in `items` that are not stored.

    def make_overflow_retry(self, error_info: ErrorInfo) -> ChatInput | None:
        """Return the input for a retry that truncates more, if `error_info` is an engine's context overflow.

        Only the engine knows how many tokens an image takes. Preprocess's own overflow error has a `param`.
        """
        is_engine_overflow = error_info.code == "context_length_exceeded" and error_info.param is None
        if is_engine_overflow and self.truncation and self.overflow_count < MAX_OVERFLOW_RETRIES:
            return replace(self, overflow_count=self.overflow_count + 1)
        return None

    @property
    def is_constrained(self) -> bool:
        """Whether generation uses a grammar. Plain `auto` does not, because a grammar cannot resume mid-output."""
        if self.output_schema is not None:
            return True
        if not self.tools or self.tool_choice.mode == "none":
            return False
        return self.tool_choice != ToolChoice() or any(tool.strict for tool in self.tools)


class RawPrompt(msgspec.Struct, frozen=True, tag="raw", omit_defaults=True):
    """Input that bypasses the chat template. Control tokens in its text are not escaped."""

    prompt: str | list[int]
    add_special_tokens: bool = True
    param: str = "prompt"  # The request field that errors name, such as `input[17]`.


type RequestInput = ChatInput | RawPrompt


class InferenceRequest(msgspec.Struct, frozen=True, array_like=True):
    """One prompt with one output: the unit that goes through the worker pipeline."""

    params: RequestParams
    input: RequestInput


class InferenceCall(msgspec.Struct, frozen=True):
    """A decoded call to any API except Responses. It runs as `choice_count` requests for each of its `inputs`."""

    params: RequestParams
    inputs: list[RequestInput]
    choice_count: int = 1


class ResponsesCall(msgspec.Struct, frozen=True, kw_only=True):
    """A decoded call to the Responses API."""

    params: RequestParams
    chat_input: ChatInput
    echo: bytes  # The echoed fields, which replace ECHO_PLACEHOLDER in the output.
    agent_options: AgentOptions | None = None  # Set if the response may need several steps.
    is_background: bool = False

    @property
    def request(self) -> InferenceRequest:
        return InferenceRequest(self.params, self.chat_input)


type DecodedCall = InferenceCall | ResponsesCall
