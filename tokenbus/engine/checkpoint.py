"""Finds or downloads a model's files, and reads its weights."""

import io
import logging
import zipfile
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy, where safetensors looks it up by name)
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from msgspec import Struct
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tokenbus.engine.config import EXTERNAL_BACKEND_HINT, EncoderConfig, read_config
from tokenbus.engine.model_files import ModelError, read_json
from tokenbus.engine.pooling import MODULES_FILE, POOLING_FILE, SENTENCE_CONFIG_FILE

log = logging.getLogger(__name__)

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
)
SHARD_INDEX = "model.safetensors.index.json"
_METADATA_FILES = (*TOKENIZER_FILES, SHARD_INDEX, MODULES_FILE, POOLING_FILE, SENTENCE_CONFIG_FILE)

type Weights = dict[str, NDArray[Any]]


class _ShardIndex(Struct):
    weight_map: dict[str, str]


def resolve_model_directory(model: str) -> Path:
    """Return the directory of `model`, a path or a hub name. Contact the hub only if the cache is incomplete."""
    model_directory = Path(model).expanduser()
    if not model_directory.is_dir():
        try:
            model_directory = _find_cached_model(model) or _download_model(model)
        except GatedRepoError as error:
            raise ModelError("it is gated. Accept its licence on the hub and set HF_TOKEN.") from error
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise ModelError("it was not found, either as a directory or as OWNER/NAME on Hugging Face.") from error
        except (OSError, httpx.HTTPError) as error:
            raise ModelError(f"it is not a directory, and downloading it failed: {error}") from error
    if missing_files := _list_missing_files(model_directory):
        raise ModelError(f"it has no {', '.join(missing_files)}. {EXTERNAL_BACKEND_HINT}")
    return model_directory


def read_weights(model_directory: Path) -> Weights:
    weights: Weights = {}
    for name in _list_weight_files(model_directory):
        try:
            weights |= load_file(model_directory / name)
        except SafetensorError as error:
            raise ModelError(f"{name} is unreadable: {error}") from error
    return weights


def zip_tokenizer(model_directory: Path) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in TOKENIZER_FILES:
            if (model_directory / name).exists():
                # A bare ZipInfo has a fixed timestamp, so equal files give an equal digest on every start.
                archive.writestr(zipfile.ZipInfo(name), (model_directory / name).read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _list_weight_files(model_directory: Path) -> list[str]:
    if (model_directory / SHARD_INDEX).exists():
        return sorted(set(read_json(model_directory / SHARD_INDEX, _ShardIndex).weight_map.values()))
    return ["model.safetensors"]


def _list_missing_files(model_directory: Path) -> list[str]:
    required_files = ["tokenizer.json", *_list_weight_files(model_directory)]
    if isinstance(read_config(model_directory), EncoderConfig):
        required_files += [MODULES_FILE, POOLING_FILE]
    return [name for name in required_files if not (model_directory / name).exists()]


def _find_cached_model(model: str) -> Path | None:
    config_path = hub.try_to_load_from_cache(model, "config.json")
    if isinstance(config_path, str) and not _list_missing_files(Path(config_path).parent):
        return Path(config_path).parent
    return None


def _download_model(model: str) -> Path:
    log.info("Downloading %s", model)  # Progress bars appear only on a terminal.
    # One file at a time, because the thread pool of snapshot_download would keep a stopped process alive.
    repository_files = hub.list_repo_files(model)
    if "config.json" not in repository_files:
        raise ModelError(f"it has no config.json. {EXTERNAL_BACKEND_HINT}")
    model_directory = Path(hub.hf_hub_download(model, "config.json")).parent
    read_config(model_directory)  # Reject an unsupported model before downloading its weights.
    if "tokenizer.json" not in repository_files:
        raise ModelError(f"it has no tokenizer.json. {EXTERNAL_BACKEND_HINT}")
    for name in _METADATA_FILES:
        if name in repository_files:
            hub.hf_hub_download(model, name)
    # The weights come last, so a cache that has them is complete.
    for name in _list_weight_files(model_directory):
        if name in repository_files:
            hub.hf_hub_download(model, name)
    return model_directory
