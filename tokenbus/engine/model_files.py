"""Reads a model directory's JSON files, and defines the error for a model that cannot be served."""

import json
from pathlib import Path

import msgspec


class ModelError(Exception):
    """The model cannot be served. The message completes the sentence "Cannot serve MODEL: ..."."""


def read_json[T](path: Path, struct_type: type[T]) -> T:
    """Decode the file at `path` as `struct_type`, or raise a ModelError that names the file."""
    try:
        # Not msgspec.json: transformers writes `Infinity` into some configs.
        return msgspec.convert(json.loads(path.read_bytes()), struct_type)
    except (OSError, ValueError) as error:
        raise ModelError(f"{path.name} is unreadable: {error}") from error


def read_optional_json[T](path: Path, struct_type: type[T]) -> T:
    """Like `read_json`, but return the defaults of `struct_type` if `path` does not exist."""
    return read_json(path, struct_type) if path.exists() else struct_type()
