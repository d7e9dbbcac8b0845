"""Reads Settings from the command line, the environment and a TOML file, in decreasing order of precedence."""

import argparse
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec
from msgspec.structs import replace

from tokenbus.schemas.settings import Settings, split_api_key

_FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}
SETTING_NAMES = list(_FIELDS)


def add_options(parser: argparse.ArgumentParser, names: Iterable[str], descriptions: Mapping[str, str]) -> None:
    """Add a flag to `parser` for each Settings field in `names`. Flags that are omitted parse as None.

    `descriptions` replaces the help of the fields that have a different meaning in this command.
    """
    for name in names:
        default = _FIELDS[name].default
        metavar = name.split("_")[-1].upper()
        description = _get_description(name)
        if default is False:
            parser.add_argument(get_flag(name), action="store_true", default=None, help=description)
        elif _is_list_setting(name):
            help_text = descriptions.get(name, f"{description} (repeatable)")
            parser.add_argument(get_flag(name), action="append", help=help_text, metavar=metavar)
        else:
            default_suffix = "" if default is None else f" (default: {default})"
            parser.add_argument(
                get_flag(name), help=descriptions.get(name, description) + default_suffix, metavar=metavar
            )


def read_settings(arguments: argparse.Namespace) -> Settings:
    values: dict[str, Any] = {}
    for name in _FIELDS:
        if text := os.environ.get(get_variable_name(name)):
            values[name] = _split_list(text) if _is_list_setting(name) else text
        if (argument := getattr(arguments, name, None)) is not None:
            values[name] = argument
    config_path = values.get("config")
    file_values = _read_config_file(config_path) if config_path else {}
    settings = _validate_settings(file_values | values, config_path)
    settings = replace(settings, tls_key=settings.tls_key or settings.tls_cert)
    tenant_key_pairs = set(map(split_api_key, settings.api_key))
    if len(tenant_key_pairs) != len({key for _, key in tenant_key_pairs}):
        raise SystemExit("tokenbus: two tenants have the same --api-key.")
    return settings


def encode_as_environment(settings: Settings) -> dict[str, str]:
    """Return the environment variables that pass `settings` to a child process.

    Unlike a command line, the environment is not visible to other users. A value that equals the configuration file's
    is left empty, so that the child reads it from the file and can reload it.
    """
    base_settings = (
        _validate_settings(_read_config_file(settings.config), settings.config) if settings.config else Settings()
    )
    environment = {}
    for name, value in msgspec.structs.asdict(settings).items():
        if value == getattr(base_settings, name):
            text = ""
        elif _is_list_setting(name):
            text = _join_list(value)
        else:
            text = str(value)
        environment[get_variable_name(name)] = text
    return environment


def _validate_settings(values: dict[str, Any], config_path: str | None) -> Settings:
    """Convert `values` to Settings, or exit with a message that names the invalid flag or `config_path`."""
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        reason, _, field_path = str(error).partition(" - at `$.")
        name = re.split(r"\W", field_path)[0]
        message = f"{get_flag(name)} is not valid ({_get_description(name)})" if name else str(config_path)
        if "regex" not in reason:  # The description explains the format better than the pattern does.
            message += f": {reason}"
        raise SystemExit(f"tokenbus: {message}") from None


def _read_config_file(path: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SystemExit(f"tokenbus: {path} cannot be read as TOML in UTF-8: {error}") from None
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for name in filter(_is_list_setting, values):
        items = values[name] if isinstance(values[name], list) else [values[name]]
        values[name] = [str(item) for item in items]
    return values


def _split_list(text: str) -> list[str]:
    """Split `text` at each comma that is not escaped with a backslash."""
    return [part.strip().replace(r"\,", ",") for part in re.split(r"(?<!\\),", text)]


def _join_list(values: list[str]) -> str:
    return ",".join(value.replace(",", r"\,") for value in values)


def _is_list_setting(name: str) -> bool:
    return name in _FIELDS and get_origin(get_args(_FIELDS[name].type)[0]) is list


def _get_description(name: str) -> str:
    return str(get_args(_FIELDS[name].type)[-1].description)


def get_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_variable_name(name: str) -> str:
    return "TOKENBUS_" + name.upper()
