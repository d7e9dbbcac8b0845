"""Token counts, ids and logprobs, as they appear in stored records and in bus messages."""

import msgspec


class Usage(msgspec.Struct, array_like=True):
    input_tokens: int = 0
    cached_tokens: int = 0  # Included in input_tokens.
    output_tokens: int = 0
    reasoning_tokens: int = 0  # Included in output_tokens.

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
        )


class TokenLogprobs(msgspec.Struct, array_like=True):
    """A sampled token's logprob and the top (token id, logprob) pairs, as the engine reports them."""

    logprob: float
    top: list[tuple[int, float]]


class Logprob(msgspec.Struct, array_like=True):
    """A token's logprob after detokenization. `data` is the token's bytes."""

    id: int
    data: bytes
    logprob: float
    top_logprobs: list[Logprob] = []

    @property
    def token(self) -> str:
        return self.data.decode(errors="replace")


class TokenizedText(msgspec.Struct, array_like=True):
    text: str
    ids: list[int]


class SampledTokens(msgspec.Struct):
    """The output token ids of one model call. Later prompts reuse them, so that the engine's prefix cache hits."""

    ids: list[int]
    tokenizer_digest: str = msgspec.field(name="tokenizer")
    prompt_characters: int  # The length of that call's prompt, and so the offset of this output in later prompts.
