"""Finds options that name a tenant, label, file or variable that does not exist, and so would have no effect."""

import difflib
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from tokenbus.cli.options import SETTING_NAMES, get_flag, get_variable_name
from tokenbus.schemas.request import DEFAULT_TENANT
from tokenbus.schemas.settings import Settings, parse_scoped_values, split_api_key

_TENANT_SCOPED_SETTINGS = ("rate_limit", "concurrency_limit")
_MODEL_SCOPED_SETTINGS = ("family", "chat_template", "tokenizer")
_NAMED_SETTINGS = ("alias", "mcp_server")
_MIN_MISSPELLING_SIMILARITY = 0.85


def find_reference_errors(settings: Settings, setting_names: Collection[str]) -> dict[str, str]:
    """Return an error message by setting name, for those of `setting_names` that have an invalid value."""
    errors = (
        *_find_unknown_tenants(settings, setting_names),
        *_find_conflicts(settings),
        *_find_missing_paths(settings),
    )
    return {name: f"{get_flag(name)} {reason}" for name, reason in errors if name in setting_names}


def check_variable_names(variable_names: Iterable[str]) -> None:
    """Exit if one of `variable_names` is a misspelled option.

    Other unknown TOKENBUS_* names are accepted, because Kubernetes defines some for a service named tokenbus.
    """
    prefix = get_variable_name("")
    known_names = [name.upper() for name in SETTING_NAMES]
    for variable_name in variable_names:
        name = variable_name.removeprefix(prefix)
        if name == variable_name or name in known_names:
            continue
        if matches := difflib.get_close_matches(name.upper(), known_names, cutoff=_MIN_MISSPELLING_SIMILARITY):
            raise SystemExit(f"tokenbus: {variable_name} is not an option. Did you mean {prefix}{matches[0]}?")


def _find_unknown_tenants(settings: Settings, setting_names: Collection[str]) -> Iterator[tuple[str, str]]:
    tenants = {split_api_key(key)[0] or DEFAULT_TENANT for key in settings.api_key} or {DEFAULT_TENANT}
    tenants_by_setting = {name: list(parse_scoped_values(getattr(settings, name))) for name in _TENANT_SCOPED_SETTINGS}
    if "api_key" in setting_names:  # Workers have --mcp-server but no keys.
        tenants_by_setting["mcp_server"] = [name.rpartition(":")[0] for name in settings.mcp_servers]
    for name, named_tenants in tenants_by_setting.items():
        for tenant in named_tenants:
            if tenant and tenant not in tenants:
                yield (
                    name,
                    f"names the tenant {tenant!r}, which has no --api-key. Tenants: {', '.join(sorted(tenants))}",
                )


def _find_conflicts(settings: Settings) -> Iterator[tuple[str, str]]:
    """Find two values for one scope or label, of which the first would be ignored."""
    for name in (*_TENANT_SCOPED_SETTINGS, *_MODEL_SCOPED_SETTINGS, *_NAMED_SETTINGS):
        values_by_scope: dict[str, str] = {}
        for value in getattr(settings, name):
            scope, _, _ = value.partition("=") if name in _NAMED_SETTINGS else value.rpartition("=")
            if values_by_scope.setdefault(scope, value) != value:
                yield name, f"has two values for {scope!r}" if scope else "has two default values"


def _find_missing_paths(settings: Settings) -> Iterator[tuple[str, str]]:
    for path in parse_scoped_values(settings.chat_template).values():
        if not os.path.exists(os.path.expanduser(path)):
            yield "chat_template", f"{path} cannot be read: the file does not exist"
    sources = [("tokenizer", source) for source in parse_scoped_values(settings.tokenizer).values()]
    if settings.model and not settings.backend:  # With --backend, --model is an alias.
        sources.append(("model", settings.model))
    for name, source in sources:
        is_repository_name = not source.startswith(("/", ".", "~")) and len(Path(source).parts) in (1, 2)
        if not is_repository_name and not os.path.isdir(os.path.expanduser(source)):
            yield name, f"{source} is neither a directory nor a Hugging Face name"
