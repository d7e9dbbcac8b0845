"""Conversion of token ids to bytes."""

import json
import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.model import BASE_MODEL
from tokenbus.schemas.errors import ApiError
from tokenbus.workers.postprocess.token_bytes import TokenBytesCache


@pytest.fixture(scope="module")
def byte_level_tokenizer():
    return Tokenizer.from_file(hf_hub_download(BASE_MODEL, "tokenizer.json")).compile()


def test_token_bytes_concatenate_to_text_for_byte_level_tokenizer(byte_level_tokenizer):
    rng = random.Random(1)
    token_bytes = TokenBytesCache(byte_level_tokenizer)
    for _ in range(300):
        text = "".join(rng.choices("ab \n.é橋🦉\ufffdŁ\u00ad", k=20))
        assert b"".join(token_bytes[token_id] for token_id in byte_level_tokenizer.encode(text).ids) == text.encode()


def test_token_bytes_are_empty_for_special_ids(byte_level_tokenizer):
    token_bytes = TokenBytesCache(byte_level_tokenizer)
    assert token_bytes[byte_level_tokenizer.token_to_id("<|im_end|>")] == b""


@pytest.mark.parametrize("token_id", [10**6, 2**40, -1])
def test_token_bytes_raise_engine_error_for_id_outside_vocabulary(byte_level_tokenizer, token_id):
    with pytest.raises(ApiError, match=f"token id {token_id}, which is not in the model's vocabulary"):
        TokenBytesCache(byte_level_tokenizer)[token_id]


def test_token_bytes_keep_leading_space_and_byte_fallback_for_sentencepiece():
    vocab = {token: token_id for token_id, token in enumerate(["a", "▁", "▁a", "<0xC3>", "<0xA9>"])}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    spec = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocab, "merges": [["▁", "a"]]},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    token_bytes = TokenBytesCache(Tokenizer.from_str(json.dumps(spec)).compile())
    assert b"".join(token_bytes[token_id] for token_id in (2, 3, 4, 1)).decode() == " aé "
