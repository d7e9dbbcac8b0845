"""The state of one generation request, advanced one forward pass at a time."""

from llguidance import LLMatcher

from tokenbus.engine.decoder import DecoderModel, KVCache
from tokenbus.engine.prefix_cache import PrefixCache
from tokenbus.engine.sampler import SampledToken, Sampler
from tokenbus.protos import vllm_pb2 as pb

PREFILL_CHUNK_TOKENS = 64  # Bounds how long other requests, and an abort, wait for the running step.


class Sequence:
    def __init__(
        self,
        prompt: list[int],
        params: pb.SamplingParams,
        *,
        matcher: LLMatcher | None,
        model: DecoderModel,
        prefix_cache: PrefixCache,
    ) -> None:
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self.matched_token_id: int | None = None
        self._params = params
        self._model = model
        self._prefix_cache = prefix_cache
        self._token_ids = list(prompt)
        self._kv_cache = KVCache(model.config)
        self._sampler = Sampler(params, prompt, eos_ids=model.eos_ids, matcher=matcher)
        self._max_length = model.config.context_length
        if params.HasField("max_tokens"):
            self._max_length = min(self._max_length, len(prompt) + params.max_tokens)

    def run_step(self) -> SampledToken | None:
        """Run one forward pass. Return the sampled token, or None while the prefill is incomplete."""
        token_ids = self._token_ids
        kv_cache = self._kv_cache
        if kv_cache.length == 0:
            # The last prompt token is always computed, because its logits are not cached.
            self._prefix_cache.restore_prefix(token_ids[:-1], kv_cache)
            self.cached_tokens = kv_cache.length
        start = kv_cache.length
        logits = self._model.forward(token_ids[start : start + PREFILL_CHUNK_TOKENS], kv_cache)
        self._prefix_cache.save_blocks(token_ids, kv_cache, previous_length=start)
        if kv_cache.length < len(token_ids):
            return None
        token = self._sampler.sample_token(logits)
        token_ids.append(token.id)
        if token.id in self._model.eos_ids and not self._params.ignore_eos:
            self.finish_reason = "stop"
        elif token.id in self._params.stop_token_ids:
            self.finish_reason = "stop"
            self.matched_token_id = token.id
        elif len(token_ids) == self._max_length:
            self.finish_reason = "length"
        return token
