"""Reads a NATS credentials file."""

from pathlib import Path


def read_nats_creds(path: str) -> str:
    """Return the file's text with each line stripped: nats-py would read a CR or a space as part of the key."""
    return "".join(f"{line.strip()}\n" for line in Path(path).read_text("utf-8-sig").splitlines())
