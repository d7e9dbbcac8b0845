"""Generates and parses ids."""

import re
from secrets import token_hex
from uuid import uuid7

_ORDERED_ID = re.compile(r"[a-z]{1,10}[_-][0-9a-f]{32}")
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{48}")
# Stores also hold ids that start with 14 hex digits of microseconds (06...). A plain UUIDv7 (01...) sorts before those.
_SORT_LAST_BIT = 1 << 127


def generate_id(prefix: str) -> str:
    return prefix + token_hex(16)


def generate_ordered_id(prefix: str) -> str:
    """Return an id that sorts by creation time, so that a list can be paginated by its keys."""
    return f"{prefix}{uuid7().int | _SORT_LAST_BIT:032x}"


def is_ordered_id(text: str) -> bool:
    return _ORDERED_ID.fullmatch(text) is not None


def generate_response_id(parent_id: str | None, input_hash: int = 0) -> str:
    """Return "resp_", the chain id of `parent_id` or a new one, and 32 random hex digits.

    A new chain id starts with the 32-bit `input_hash`, which routes all turns to the same workers without a lookup.
    """
    chain_id = get_chain_id(parent_id) if parent_id and is_response_id(parent_id) else f"{input_hash:08x}{token_hex(4)}"
    return generate_id(f"resp_{chain_id}")


def is_response_id(text: str) -> bool:
    return _RESPONSE_ID.fullmatch(text) is not None


def get_chain_id(response_id: str) -> str:
    return response_id[5:21]


def make_item_id(prefix: str, response_id: str, index: int) -> str:
    """Deterministic, so that a retried step gives its items the same ids."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:04x}"


def get_response_id(item_id: str) -> str:
    """Return the `response_id` from which `make_item_id` made `item_id`."""
    return "resp_" + item_id.partition("_")[2][:48]


def make_call_id(request_id: str, generation_index: int, part_index: int) -> str:
    """`generation_index` distinguishes the choices, or the agent loop's model calls, of one API call."""
    return f"call_{request_id[-24:]}{generation_index:03x}{part_index:04x}"
