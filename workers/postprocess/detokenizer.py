"""The per-model state of the postprocess role: the tokenizer, the token bytes and the compiled formats."""

from functools import cache

from tokenbus.formats.compiled_format import CompiledFormat
from tokenbus.formats.families import FAMILIES, REASONING_FORMATS
from tokenbus.schemas.membership import ModelInfo
from tokenbus.schemas.stored.tokens import Logprob, TokenLogprobs
from tokenbus.storage.tokenizer_store import TokenizerFiles
from tokenbus.workers.postprocess.token_bytes import TokenBytesCache
from tokenbus.workers.tokenizer import open_tokenizer


class Detokenizer:
    def __init__(self, model: ModelInfo, files: TokenizerFiles) -> None:
        self.model = model
        self.tokenizer = open_tokenizer(files).compile()
        self.token_bytes = TokenBytesCache(self.tokenizer)
        added_tokens = {token_id: token.content for token_id, token in self.tokenizer.added_tokens.items()}

        def compile_format(family_name: str | None, reasoning_format_name: str | None) -> CompiledFormat:
            family = FAMILIES.get(family_name or "")
            reasoning_format = REASONING_FORMATS.get(reasoning_format_name or "")
            return CompiledFormat(family, reasoning_format, added_tokens)

        self.get_compiled_format = cache(compile_format)

    def decode_logprob(self, token_id: int, logprobs: TokenLogprobs) -> Logprob:
        """Return the `logprobs` of the sampled token `token_id`, with the bytes of each token added."""
        top_logprobs = [Logprob(top_id, self._get_display_bytes(top_id), logprob) for top_id, logprob in logprobs.top]
        return Logprob(
            id=token_id, data=self._get_display_bytes(token_id), logprob=logprobs.logprob, top_logprobs=top_logprobs
        )

    def _get_display_bytes(self, token_id: int) -> bytes:
        """Return the bytes of `token_id`, or its vocabulary entry if it is a special token, which has no bytes."""
        # A top token can be a padding row of the model's output layer, which has no vocabulary entry.
        if token_id not in self.token_bytes and not self.token_bytes.is_in_vocabulary(token_id):
            return b""
        return self.token_bytes[token_id] or (self.tokenizer.id_to_token(token_id) or "").encode()
