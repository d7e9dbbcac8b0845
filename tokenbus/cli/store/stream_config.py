"""Upgrades the stream configurations in a data directory. The broker must not be running."""

import json
from hashlib import sha256
from pathlib import Path

from tokenbus.cli.store.files import sync_path
from tokenbus.cli.store.highwayhash import compute_hashes

_CHECKSUM_BYTES = 8


def allow_message_deletes(data_directory: Path) -> None:
    """Clear `deny_delete` in the KV buckets of earlier releases, so that their messages can be erased.

    The broker's API cannot clear it. Each stream's `meta.inf` has the configuration, and `meta.sum` its checksum.
    """
    for config_path in data_directory.glob("jetstream/*/streams/KV_tokenbus_*/meta.inf"):
        staged_config_path = config_path.with_name("upgraded.inf")
        staged_checksum_path = config_path.with_name("upgraded.sum")
        try:
            config = json.loads(config_path.read_bytes())
            if config.get("deny_delete"):
                data = json.dumps(config | {"deny_delete": False}).encode()
                (checksum,) = compute_hashes([sha256(config["name"].encode()).digest()], [data])
                staged_config_path.write_bytes(data)
                staged_checksum_path.write_text(checksum.to_bytes(_CHECKSUM_BYTES, "little").hex())
                sync_path(staged_config_path)
                sync_path(staged_checksum_path)
                staged_config_path.replace(config_path)
        except OSError, ValueError:  # As on a full disk. The stream is unchanged, and the next start tries again.
            continue
        # This also completes an upgrade that was interrupted between the two renames.
        if staged_checksum_path.exists():
            staged_checksum_path.replace(config_path.with_name("meta.sum"))
            sync_path(config_path.parent)
