"""Models without weights: a real tokenizer, a chat template and that template's tokens."""

import functools
import io
import json
import random
import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer

from tests.support.templates import read_template

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTROL_TOKEN_PATTERN = re.compile(r"<[|｜][\w▁]+[|｜]>")
# Added tokens of the model families' real tokenizers, in forms that CONTROL_TOKEN_PATTERN does not cover.
FAMILY_TOKEN_PATTERN = re.compile(
    r"\[/?[A-Z_]{4,}\]|</?arg_(?:key|value)>|</?minimax:tool_call>|｜DSML｜|<\|\w+>|<\w+\|>|<\|\"\|>|<\|python_tag\|>"
)
HARMONY_TOKENS = ["<|constrain|>", "<|call|>", "<|return|>"]
MIN_FILLER_WORD_LENGTH = 12
SMALL_VOCAB_SIZE = 1500
DEFAULT_EOS_TOKEN = "<|im_end|>"
DEFAULT_BOS_TOKEN = "<|endoftext|>"
# Added tokens that are not flagged as special.
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


class ModelFixture:
    """A model directory, with its tokenizer for encoding scripts and decoding prompts."""

    def __init__(self, directory: Path, eos: str = DEFAULT_EOS_TOKEN, bos: str = DEFAULT_BOS_TOKEN) -> None:
        self.directory = directory
        self.tokenizer_json = (directory / "tokenizer.json").read_text()
        self.tokenizer = Tokenizer.from_str(self.tokenizer_json).compile()
        self.eos_id = self.get_token_id(eos)
        self.bos_id = self.get_token_id(bos)

    def get_token_id(self, token: str) -> int:
        token_id = self.tokenizer.token_to_id(token)
        assert token_id is not None, f"{token!r} is not a token"
        return token_id

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`. Control tokens and markers in it each become their own token id."""
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)

    def encode_bytes(self, data: bytes) -> list[int]:
        """Return one token id for each byte of `data`, which need not be UTF-8."""
        # Byte-level BPE maps a printable byte to the same code point, and the others to code points from 256.
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        unprintable = [byte for byte in range(256) if byte not in printable]
        return [self.get_token_id(chr(byte if byte in printable else 256 + unprintable.index(byte))) for byte in data]

    def make_filler_text(self, size: int, seed: int = 0) -> str:
        """Return `size` characters of words that are each one long token, so that a long text has few ids."""
        words = random.Random(seed).choices(self._long_words, k=size // MIN_FILLER_WORD_LENGTH + 1)
        return " ".join(words)[: size - 1] + "."

    @functools.cached_property
    def _long_words(self) -> list[str]:
        pattern = re.compile(f"Ġ[a-z]{{{MIN_FILLER_WORD_LENGTH},}}")  # Ġ is a space in byte-level BPE.
        return sorted(token[1:] for token in self.tokenizer.get_vocab() if pattern.fullmatch(token))

    @functools.cached_property
    def archive(self) -> bytes:
        """The model directory as the ZIP file that GetTokenizer returns."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for file in sorted(self.directory.iterdir()):
                archive.write(file, file.name)
        return buffer.getvalue()


def build_model(
    directory: Path,
    name: str = "qwen3",
    *,
    chat_template: str | None = None,
    eos: str = DEFAULT_EOS_TOKEN,
    bos: str = DEFAULT_BOS_TOKEN,
    special: Iterable[str] = (),
    markers: Iterable[str] = (),
    adds_bos: bool = False,
    small: bool = False,
) -> ModelFixture:
    """Write a model into `directory`, with the published template `name` or else the template text `chat_template`.

    `special` and `markers` are tokens to add beyond those found in the template. With `adds_bos`, the tokenizer
    puts `bos` before what it encodes, as Llama's does. A `small` tokenizer has few merges and loads quickly.
    """
    chat_template = read_template(name) if chat_template is None else chat_template
    spec = json.loads(_build_small_tokenizer_json()) if small else _load_base_tokenizer()
    control_tokens = {eos, bos, *special, *CONTROL_TOKEN_PATTERN.findall(chat_template)}
    tokens = control_tokens | {*markers, *(marker for marker in MARKERS if marker in chat_template)}
    ids = dict(spec["model"]["vocab"])
    added_tokens = spec["added_tokens"]
    for token in sorted(tokens - {entry["content"] for entry in added_tokens}):
        token_id = ids.setdefault(token, len(ids))
        added_tokens.append({**added_tokens[0], "id": token_id, "content": token, "special": token in control_tokens})
    if adds_bos:
        spec["post_processor"] = _make_bos_processor(bos, ids[bos])
    files = {
        "tokenizer.json": spec,
        "tokenizer_config.json": {"chat_template": chat_template, "eos_token": eos, "bos_token": bos},
        "config.json": {"eos_token_id": ids[eos], "bos_token_id": ids[bos]},
        "generation_config.json": {"eos_token_id": ids[eos]},
    }
    directory.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (directory / file).write_text(json.dumps(content))
    return ModelFixture(directory, eos, bos)


def _load_base_tokenizer() -> dict[str, Any]:
    cached_path = try_to_load_from_cache(BASE_MODEL, "tokenizer.json")
    path = cached_path if isinstance(cached_path, str) else hf_hub_download(BASE_MODEL, "tokenizer.json")
    return json.loads(Path(path).read_bytes())


@functools.cache
def _build_small_tokenizer_json() -> str:
    spec = _load_base_tokenizer()
    vocab = {token: token_id for token, token_id in spec["model"]["vocab"].items() if token_id < SMALL_VOCAB_SIZE}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"])
    merges = [pair for pair in pairs if vocab.keys() >= {*pair, "".join(pair)}]
    return json.dumps(spec | {"model": spec["model"] | {"vocab": vocab, "merges": merges}})


def _make_bos_processor(bos: str, bos_id: int) -> dict[str, Any]:
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}},
    }
