"""Tokenizes a rendered prompt: escaped text as plain text, and each stored turn as the ids that were sampled."""

import re
from collections.abc import Callable, Iterable
from secrets import token_hex
from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache, cached
from tokenizers import AddedToken, Tokenizer

from tokenbus.formats.markers import is_marker_shaped
from tokenbus.schemas.bus_messages import PACKED_ID_BYTES
from tokenbus.schemas.errors import make_bad_request_error
from tokenbus.workers.preprocess.escaping import ControlTokenEscaper, build_trie_pattern
from tokenbus.workers.preprocess.packing import TokenIdPacker, pack_ids

_CONTROL_TOKEN_PATTERN = re.compile(r"<[|｜].+[|｜]>")
_NEVER_MATCHING_REGEX = "(?!)"
# A prompt with more characters than this is split into spans at the start or end of each turn.
_MAX_UNSPLIT_CHARACTERS = 16_000
_MAX_UNCACHED_SPANS = 4  # A prompt's spans are cached only if it has more than this many.
_CACHE_MAX_BYTES = 32 * 2**20
# Estimates of a cache entry's size, including its key and text.
_CACHE_ENTRY_OVERHEAD_BYTES = 200
_SPAN_BYTES_PER_PACKED_BYTE = 3
_TURN_BYTES_PER_PACKED_BYTE = 15


class CachedTurn(NamedTuple):
    """The sampled token ids of an earlier assistant turn, and their decoded text."""

    text: str
    packed_ids: bytes


class PromptTokenizer:
    """Adds an alias token with a secret name for each control token.

    In a prompt with escaped text, the control tokens that the template wrote are replaced with their aliases. The
    prompt is then unescaped and encoded in one call, with matching of the original control tokens disabled.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        added_tokens: dict[int, AddedToken],
        is_marker: Callable[[str], bool],
        extra_escaped_strings: Iterable[str],
        sample_prompt: str,
    ) -> None:
        control_tokens = {
            token_id: token for token_id, token in added_tokens.items() if _is_control_token(token, is_marker)
        }
        secret = token_hex(8)
        self._aliases = {token.content: f"<{secret}:{token_id}>" for token_id, token in control_tokens.items()}
        # Precedes text that follows sampled ids, because some tokenizers treat the start of a text differently.
        self._splice_token = f"<{secret}>"
        tokenizer.add_special_tokens(
            [_copy_token(token, token.content, token.normalized) for token in control_tokens.values()]
        )
        tokenizer.add_tokens(
            [_copy_token(token, self._aliases[token.content], normalized=False) for token in control_tokens.values()]
        )
        tokenizer.add_tokens([AddedToken(self._splice_token, normalized=False)])
        self.tokenizer = tokenizer.compile()

        ids_by_text = {token.content: token_id for token_id, token in self.tokenizer.added_tokens.items()}
        original_ids_by_alias_id = {
            ids_by_text[self._aliases[token.content]]: token_id for token_id, token in control_tokens.items()
        }
        self._packer = TokenIdPacker(
            max([self.tokenizer.get_vocab_size(), *ids_by_text.values()]) + 1, original_ids_by_alias_id
        )
        # Alias ids follow the ids of the model.
        self.vocabulary_size = min([*original_ids_by_alias_id, ids_by_text[self._splice_token]])
        control_regex = build_trie_pattern(sorted(self._aliases)) if control_tokens else _NEVER_MATCHING_REGEX
        self._control_pattern = re.compile(control_regex)
        # Prepended when decoding a turn, because some decoders drop a leading space.
        self._decode_prefix_ids = self.tokenizer.encode("a", add_special_tokens=False).ids
        self._span_delimiter = _select_span_delimiter(control_tokens, added_tokens, sample_prompt)
        self.escaper = ControlTokenEscaper([*self._aliases, *extra_escaped_strings])

        span_cache = LRUCache[object, bytes](_CACHE_MAX_BYTES, getsizeof=_estimate_span_bytes)
        self._encode_span_cached = cached(span_cache, key=lambda *args: args, lock=Lock())(self._encode_span)
        turn_cache = LRUCache[object, CachedTurn](_CACHE_MAX_BYTES, getsizeof=_estimate_turn_bytes)
        self.get_cached_turn = cached(turn_cache, key=lambda *args: args, lock=Lock())(self._decode_turn)

    def encode_raw(self, prompt: str, add_special_tokens: bool) -> bytes:
        return self._packer.pack_encoding(self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens))

    def decode_ids(self, token_ids: list[int]) -> str:
        """Return the text of `token_ids`. Ids beyond the model's vocabulary are rejected: they would reveal aliases."""
        for token_id in token_ids:
            if token_id >= self.vocabulary_size:
                raise make_bad_request_error(f"The token id {token_id} is not in the model's vocabulary.", "tokens")
        return self.tokenizer.decode(token_ids, skip_special_tokens=False)

    def _decode_turn(self, tenant: str, token_ids: tuple[int, ...]) -> CachedTurn:
        """Decode and pack `token_ids`. `tenant` is unused, except as part of the cache key."""
        text = self.tokenizer.decode([*self._decode_prefix_ids, *token_ids], skip_special_tokens=False)
        prefix_length = len(self.tokenizer.decode(self._decode_prefix_ids))
        return CachedTurn(text[prefix_length:], pack_ids(token_ids))

    def encode_prompt(self, prompt: str, tenant: str, turns: Iterable[tuple[int, CachedTurn]] = ()) -> bytes:
        """Return the packed token ids of `prompt`.

        `turns` holds (character offset, turn) pairs. A turn's ids are reused if `prompt` has its text at that offset.
        """
        segments = []  # The text before, between and after the reused turns.
        packed_turns = []
        offset = 0
        for turn_offset, turn in turns:
            if turn_offset >= offset and turn.text and prompt.startswith(turn.text, turn_offset):
                segments.append(prompt[offset:turn_offset])
                packed_turns.append(turn.packed_ids)
                offset = turn_offset + len(turn.text)
        segments.append(prompt[offset:])
        # An agent's prompt repeats all earlier turns. No token crosses a control token, so each span is cacheable.
        should_split = len(prompt) > _MAX_UNSPLIT_CHARACTERS and self._span_delimiter != ""
        spans_by_segment = [segment.split(self._span_delimiter) if should_split else [segment] for segment in segments]
        should_cache = should_split and sum(map(len, spans_by_segment)) > _MAX_UNCACHED_SPANS
        encode_span = self._encode_span_cached if should_cache else self._encode_span
        packed_chunks: list[bytes] = []
        for packed_turn, (first_span, *other_spans) in zip([b"", *packed_turns], spans_by_segment, strict=True):
            packed_chunks += (packed_turn, encode_span(tenant, self._splice_token if packed_turn else "", first_span))
            packed_chunks += [encode_span(tenant, self._span_delimiter, span) for span in other_spans]
        return b"".join(packed_chunks)

    def _encode_span(self, tenant: str, prefix: str, text: str) -> bytes:
        """Encode `prefix + text`, without the splice token id. `tenant` is unused, except as part of the cache key."""
        packed_ids = self._encode_text(prefix + text)
        return packed_ids[PACKED_ID_BYTES:] if prefix == self._splice_token else packed_ids

    def _encode_text(self, text: str) -> bytes:
        if has_escapes := self.escaper.has_escapes(text):
            text = self.escaper.unescape_text(self._control_pattern.sub(lambda match: self._aliases[match[0]], text))
        # The template has already written the BOS token, if the model uses one.
        encoding = self.tokenizer.encode(text, add_special_tokens=False, encode_special_tokens=has_escapes)
        return self._packer.pack_encoding(encoding)


def _is_control_token(token: AddedToken, is_marker: Callable[[str], bool]) -> bool:
    if not token.content.strip():
        return False
    if token.special or _CONTROL_TOKEN_PATTERN.fullmatch(token.content):
        return True
    return is_marker_shaped(token.content) and is_marker(token.content)


def _select_span_delimiter(
    control_tokens: dict[int, AddedToken], added_tokens: dict[int, AddedToken], sample_prompt: str
) -> str:
    """Return the most frequent control token in `sample_prompt` that is safe to split at, or "" if there is none.

    A token is safe if it matches regardless of the preceding text and is not a substring of another added token.
    """
    candidates = [
        token.content
        for token in control_tokens.values()
        if token.content in sample_prompt
        and not (token.lstrip or token.single_word)
        and sum(token.content in other_token.content for other_token in added_tokens.values()) == 1
    ]
    return max(candidates, key=sample_prompt.count, default="")


def _estimate_span_bytes(packed_ids: bytes) -> int:
    return _SPAN_BYTES_PER_PACKED_BYTE * len(packed_ids) + _CACHE_ENTRY_OVERHEAD_BYTES


def _estimate_turn_bytes(turn: CachedTurn) -> int:
    return _TURN_BYTES_PER_PACKED_BYTE * len(turn.packed_ids) + _CACHE_ENTRY_OVERHEAD_BYTES


def _copy_token(token: AddedToken, content: str, normalized: bool) -> AddedToken:
    return AddedToken(
        content, single_word=token.single_word, lstrip=token.lstrip, rstrip=token.rstrip, normalized=normalized
    )
