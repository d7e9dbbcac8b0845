"""Verifies the store in a data directory and repairs its damaged blocks. The broker must not be running.

After a damaged record, nats-server discards the rest of the block, and 2.9 also acknowledges writes to that block
which it cannot read back. `up` runs this module as a process, to keep numpy and the blocks out of its own memory.
It prints one line per repaired block.
"""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from tokenbus.cli.store.blocks import Block, find_damaged_blocks, parse_index, rebuild_block
from tokenbus.cli.store.files import STREAM_INDEX_NAME, list_block_files, sync_path
from tokenbus.cli.store.stream_config import allow_message_deletes

_BATCH_BYTES = 32 * 2**20
_VERIFIED_FILE_NAME = "verified-blocks.json"


def repair_store(data_directory: Path) -> Iterator[str]:
    """Repair the blocks that are damaged, and yield a description of each. The original files are kept."""
    verified_path = data_directory / _VERIFIED_FILE_NAME
    verified_versions = set()
    with contextlib.suppress(OSError, ValueError, TypeError):
        verified_versions = set(json.loads(verified_path.read_text()))
    paths = [path for path in list_block_files(data_directory) if _get_file_version(path) not in verified_versions]
    backup_directory = data_directory / "damaged" / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
    for batch in _read_batches(paths):
        for block in find_damaged_blocks(list(batch.values())):
            path = next(path for path, candidate in batch.items() if candidate is block)
            yield _repair_block(path, block, backup_directory / block.stream_name)
    with contextlib.suppress(OSError):  # On a full disk, the next start verifies these blocks again.
        verified_path.write_text(json.dumps([_get_file_version(path) for path in list_block_files(data_directory)]))


def _get_file_version(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino}:{status.st_size}:{status.st_ctime_ns}"


def _read_batches(paths: list[Path]) -> Iterator[dict[Path, Block]]:
    batch: dict[Path, Block] = {}
    for path in paths:
        index_data = b""
        if not path.with_name(STREAM_INDEX_NAME).exists():
            with contextlib.suppress(FileNotFoundError):
                index_data = path.with_suffix(".idx").read_bytes()
        batch[path] = Block(
            stream_name=path.parents[1].name,
            number=int(path.stem),
            data=path.read_bytes(),
            deletion_index=parse_index(index_data),
        )
        if sum(len(block.data) for block in batch.values()) >= _BATCH_BYTES:
            yield batch
            batch = {}
    yield batch


def _repair_block(path: Path, block: Block, backup_directory: Path) -> str:
    """Replace the file at `path`. The steps are ordered so that the next run completes an interrupted repair."""
    rebuilt_block = rebuild_block(block)
    backup_directory.mkdir(parents=True, exist_ok=True)
    rebuilt_path = backup_directory / f"{path.name}.rebuilt"
    rebuilt_path.write_bytes(rebuilt_block.data)
    sync_path(rebuilt_path)
    backup_path = backup_directory / path.name
    try:
        os.link(path, backup_path)  # Needs no free space.
    except OSError:
        shutil.copyfile(path, backup_path)
    # A consumer's position can be past the new end of the stream, where it would skip new jobs. Workers recreate it.
    consumer_paths = list((path.parents[1] / "obs").glob("*"))
    _move_files([*consumer_paths, path.with_name(STREAM_INDEX_NAME), path.with_suffix(".fss")], backup_directory)
    sync_path(backup_directory)
    if rebuilt_block.data:
        rebuilt_path.replace(path)
    else:
        rebuilt_path.unlink()
        path.unlink()
    _move_files([path.with_suffix(".idx")], backup_directory)
    sync_path(path.parent)
    damage = f"{rebuilt_block.damaged_byte_count} of {len(block.data)} bytes are unreadable"
    if not rebuilt_block.damaged_byte_count:
        damage = "its last records are missing"
    return (
        f"block {path.name} of the stream {block.stream_name} was damaged: {damage}."
        f" Recovered {rebuilt_block.message_count} records. The original file is {backup_path}"
    )


def _move_files(paths: list[Path], target_directory: Path) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            path.rename(target_directory / path.name)


if __name__ == "__main__":
    try:
        allow_message_deletes(Path(sys.argv[1]))
        for description in repair_store(Path(sys.argv[1])):
            print(description, flush=True)
    except OSError as error:
        raise SystemExit(str(error)) from None
