"""Loads a model's tokenizer, chat template and configuration files."""

import asyncio
import contextlib
import io
import json
import logging
import zipfile
from pathlib import Path

import msgspec

from tokenbus.formats.families import FAMILIES
from tokenbus.schemas.settings import Settings, parse_scoped_values
from tokenbus.storage.tokenizer_store import FAMILY_FILE, TokenizerFiles, parse_json_file
from tokenbus.workers.dispatch.client import EngineClient, EngineInfo, parse_sampling_defaults

log = logging.getLogger(__name__)

_CONFIG_FILE_NAMES = ("generation_config.json", "config.json")
_FILE_NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    *_CONFIG_FILE_NAMES,
)


class _ModelConfig(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class TokenizerSource:
    """Loads an engine's files. --tokenizer, --family and --chat-template override them."""

    def __init__(self, settings: Settings) -> None:
        self._locations = parse_scoped_values(settings.tokenizer)
        self._families = parse_scoped_values(settings.family)
        if unknown_families := set(self._families.values()) - FAMILIES.keys():
            raise SystemExit(f"tokenbus: --family {unknown_families.pop()!r} is not one of {', '.join(FAMILIES)}")
        self._templates = {
            model: _read_template(path) for model, path in parse_scoped_values(settings.chat_template).items()
        }

    async def load_files(self, client: EngineClient, info: EngineInfo) -> TokenizerFiles:
        location = _get_model_setting(self._locations, info.name, "--tokenizer")
        if location is None and (archive := await client.download_tokenizer_archive()):
            files = await asyncio.to_thread(_extract_archive, archive)
        else:
            files = await asyncio.to_thread(_read_directory_or_download, location or info.tokenizer_path)
        if "tokenizer.json" not in files:
            raise ValueError("its model has no tokenizer.json. Set --tokenizer to a directory or model that has one")
        overrides = {
            FAMILY_FILE: _get_model_setting(self._families, info.name, "--family"),
            "chat_template.jinja": _get_model_setting(self._templates, info.name, "--chat-template"),
        }
        return files | {name: text.encode() for name, text in overrides.items() if text is not None}


def parse_eos_ids(files: TokenizerFiles) -> tuple[int, ...]:
    """Return the sorted union of the `eos_token_id` values in the configuration files among `files`."""
    eos_ids: set[int] = set()
    for name in _CONFIG_FILE_NAMES:
        value = parse_json_file(files, name, _ModelConfig).eos_token_id
        if isinstance(value, list):
            eos_ids.update(value)
        elif value is not None:
            eos_ids.add(value)
    return tuple(sorted(eos_ids))


def get_default_sampling(info: EngineInfo, files: TokenizerFiles) -> dict[str, int | float]:
    """Return the sampling parameters that the engine's own HTTP server would apply to a request that sets none."""
    if not info.uses_generation_config:
        return info.default_sampling
    return parse_sampling_defaults(files.get("generation_config.json", b"")) | info.default_sampling


def _get_model_setting(values_by_scope: dict[str, str], model_name: str, flag: str) -> str | None:
    """Return the value for `model_name`, else for its last path segment, else the unscoped value."""
    scopes = (model_name, model_name.rstrip("/").rpartition("/")[2], "")
    for unmatched_scope in values_by_scope.keys() - set(scopes):
        log.warning("the %s for %r does not apply to the model %r", flag, unmatched_scope, model_name)
    return next((values_by_scope[scope] for scope in scopes if scope in values_by_scope), None)


def _read_template(path: str) -> str:
    try:
        source = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"tokenbus: --chat-template {path} cannot be read as UTF-8 text: {error}") from None
    # Almost any text is valid Jinja, so the wrong file would silently become every request's prompt.
    with contextlib.suppress(ValueError):
        json.loads(source)
        raise SystemExit(f"tokenbus: --chat-template {path} is JSON. Pass a file with only the Jinja template.")
    if "messages" not in source:
        raise SystemExit(f"tokenbus: --chat-template {path} is not a chat template: it does not read `messages`.")
    return source


def _extract_archive(data: bytes) -> TokenizerFiles:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in _FILE_NAMES if name in archive.namelist()}


def _read_directory_or_download(location: str) -> TokenizerFiles:
    """`location` is a local directory or a Hugging Face repository as NAME[@REVISION]."""
    directory = Path(location).expanduser()
    if not directory.is_dir():
        if directory.is_absolute():
            raise ValueError(f"its tokenizer is in {location}, which is not on this machine. Use --tokenizer")
        from huggingface_hub import snapshot_download  # Slow to import, and most engines send their files.

        name, _, revision = location.partition("@")
        directory = Path(snapshot_download(name, revision=revision or None, allow_patterns=list(_FILE_NAMES)))
        # The cache names a snapshot's directory after its commit.
        log.info("loaded the tokenizer and chat template of %r at commit %s", name, directory.name)
    return {name: (directory / name).read_bytes() for name in _FILE_NAMES if (directory / name).is_file()}
