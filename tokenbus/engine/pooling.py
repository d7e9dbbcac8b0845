"""Reduces an encoder's hidden states to one embedding, as the model's sentence-transformers files specify."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenbus.engine.config import EXTERNAL_BACKEND_HINT
from tokenbus.engine.model_files import ModelError, read_json, read_optional_json

MODULES_FILE = "modules.json"
POOLING_FILE = "1_Pooling/config.json"
SENTENCE_CONFIG_FILE = "sentence_bert_config.json"

_POOLING_MODES = {"cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean"}


class Pooling(NamedTuple):
    mode: str
    is_normalized: bool
    max_length: int | None

    def compute_embedding(self, hidden_states: NDArray[np.float32]) -> NDArray[np.float32]:
        """Pool `hidden_states`, which has one row per token."""
        vector: NDArray[np.float32] = hidden_states[0] if self.mode == "cls" else hidden_states.mean(axis=0)
        if self.is_normalized:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        return vector


class _Module(Struct):
    type: str


class _SentenceConfig(Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False


class _TokenizerNormalizer(Struct):
    normalizer: dict[str, Any] | None = None


def read_pooling(model_directory: Path) -> Pooling:
    """Read the pooling settings in `model_directory`. Raise ModelError for those that are not implemented."""
    modules = {module.type.rpartition(".")[2] for module in read_json(model_directory / MODULES_FILE, list[_Module])}
    if unsupported := modules - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(
            f"{MODULES_FILE} lists {', '.join(sorted(unsupported))}, which is unsupported. {EXTERNAL_BACKEND_HINT}"
        )
    sentence_config = read_optional_json(model_directory / SENTENCE_CONFIG_FILE, _SentenceConfig)
    if sentence_config.do_lower_case:
        normalizer = read_json(model_directory / "tokenizer.json", _TokenizerNormalizer).normalizer or {}
        if not normalizer.get("lowercase"):
            raise ModelError(
                f"{SENTENCE_CONFIG_FILE} sets do_lower_case, but tokenizer.json does not. {EXTERNAL_BACKEND_HINT}"
            )
    return Pooling(
        mode=_read_pooling_mode(model_directory),
        is_normalized="Normalize" in modules,
        max_length=sentence_config.max_seq_length,
    )


def _read_pooling_mode(model_directory: Path) -> str:
    fields = read_json(model_directory / POOLING_FILE, dict[str, Any])
    # A file has either one `pooling_mode` string or a `pooling_mode_NAME` flag for each mode.
    prefix = "pooling_mode_"
    flags = [name.removeprefix(prefix) for name, is_set in fields.items() if name.startswith(prefix) and is_set]
    mode = str(fields.get("pooling_mode") or "+".join(flags))
    if mode not in _POOLING_MODES:
        raise ModelError(
            f"its pooling mode is {mode!r}, and only 'cls' and 'mean' are supported. {EXTERNAL_BACKEND_HINT}"
        )
    return _POOLING_MODES[mode]
