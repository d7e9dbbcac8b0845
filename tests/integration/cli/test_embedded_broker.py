"""The embedded broker with a damaged store, a full disk or a frozen process."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess

import nats
import psutil
import pytest
from nats.js.errors import APIError, NotFoundError

from tests.support.mock_vllm import MockVllmEngine
from tests.support.ports import find_free_port
from tests.support.stack import Stack
from tests.support.waiting import wait_until
from tokenbus.cli import broker as broker_module
from tokenbus.cli import broker_monitor, progress
from tokenbus.cli.broker import EmbeddedBroker
from tokenbus.cli.store import files
from tokenbus.cli.supervisor import Supervisor
from tokenbus.schemas.settings import Settings

STREAM = "records"
MESSAGE_COUNT = 40
DISK_BYTES = 32 * 2**20
CHUNK = bytes(2**18)


class SupervisedBroker:
    def __init__(self, data_directory):
        self.child = EmbeddedBroker(Settings(data_dir=str(data_directory)), find_free_port())
        self.supervisor = Supervisor()

    def __enter__(self):
        self.supervisor.start_stage(self.child)
        self.wait_until_listening()
        self.call(lambda jetstream: jetstream.account_info())
        return self

    def __exit__(self, *exception_info):
        self.supervisor.stop_children(signal.SIGTERM, timeout_s=10)
        self.child.close()

    def wait_until_listening(self):
        process = psutil.Process(self.child.process.pid)
        wait_until(lambda: any(c.status == psutil.CONN_LISTEN for c in process.net_connections()), "the broker")

    def wait_for_restart(self):
        wait_until(self.supervisor.poll_children, "the broker to be stopped")
        wait_until(lambda: self.supervisor.poll_children() or self.child.process, "the broker to start")
        self.wait_until_listening()

    def call(self, operation):
        async def run_operation():
            async with await nats.connect(self.child.url, allow_reconnect=False) as connection:
                return await operation(connection.jetstream(timeout=10))

        return asyncio.run(run_operation())

    def create_stream(self, **config):
        self.call(lambda jetstream: jetstream.add_stream(name=STREAM, subjects=["key.*"], **config))

    def write_keys(self, keys, make_value=lambda key: make_payload(key)):
        async def publish_messages(jetstream):
            for key in keys:
                await jetstream.publish(f"key.{key}", make_value(key), headers={"A": "b"} if key % 2 else None)

        self.call(publish_messages)

    def list_readable_keys(self, key_count):
        async def read_messages(jetstream):
            keys = set()
            for key in range(key_count):
                with contextlib.suppress(NotFoundError):
                    assert (await jetstream.get_last_msg(STREAM, f"key.{key}")).data == make_payload(key)
                    keys.add(key)
            return keys

        return self.call(read_messages)

    def fill_store(self):
        """Write until the broker rejects a message, and return the stream's size."""
        with pytest.raises(APIError, match=r"insufficient resources|resource limits"):
            self.write_keys(range(1000, 2000), lambda _: CHUNK)
        return self.call(lambda jetstream: jetstream.stream_info(STREAM)).state.bytes


def make_payload(key):
    """The lengths cover every remainder of the checksum's 32-byte packets."""
    return f"<{key}>".encode().ljust(1000 + key, b"x")


def flip_byte(data, offset):
    return data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset + 1 :]


def find_record_start(data, key):
    return data.index(f"key.{key}<".encode()) - 22


@pytest.fixture
def small_disk(tmp_path):
    directory = tmp_path / "disk"
    directory.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "tmpfs", directory]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root on Linux")
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.fixture(autouse=True)
def disable_restart_interval(monkeypatch):
    monkeypatch.setattr(broker_module, "_MIN_RESTART_INTERVAL_S", 0)


def fill_disk(path):
    with pytest.raises(OSError, match="No space"), path.open("wb", buffering=0) as file:
        while True:
            file.write(CHUNK)


@pytest.mark.parametrize(
    ("damage_block", "lost_keys"),
    [
        pytest.param(lambda data: data[:-4096] + bytes(4096), {36, 37, 38, 39}, id="zeroed-end"),
        pytest.param(lambda data: flip_byte(data, data.index(b"<20>") + 9), {20}, id="payload"),
        pytest.param(lambda data: flip_byte(data, find_record_start(data, 2) + 2), {2}, id="length"),
        pytest.param(lambda data: bytes(len(data)), set(range(MESSAGE_COUNT)), id="whole-block"),
    ],
)
def test_start_recovers_undamaged_records_and_keeps_original_block(tmp_path, caplog, damage_block, lost_keys):
    deleted_keys = {0, 10, 30}
    with SupervisedBroker(tmp_path) as broker:
        broker.create_stream()
        broker.write_keys(range(MESSAGE_COUNT))
        for key in deleted_keys:
            broker.call(lambda jetstream, key=key: jetstream.purge_stream(STREAM, subject=f"key.{key}"))
        broker.write_keys([100])
    (block_path,) = files.list_block_files(tmp_path)
    data = block_path.read_bytes()
    # The damage spares the tombstones that nats-server 2.10 and later append, and the record after them.
    damaged_size = data.index(make_payload(MESSAGE_COUNT - 1)) + len(make_payload(MESSAGE_COUNT - 1)) + 8
    damaged_data = damage_block(data[:damaged_size]) + data[damaged_size:]
    block_path.write_bytes(damaged_data)

    with SupervisedBroker(tmp_path) as broker:
        broker.write_keys([101, 102])
        assert broker.list_readable_keys(103) == {*range(MESSAGE_COUNT), 100, 101, 102} - lost_keys - deleted_keys
    (backup_path,) = tmp_path.glob("damaged/**/*.blk")
    assert backup_path.read_bytes() == damaged_data
    (message,) = caplog.messages
    assert str(backup_path) in message


def test_consumer_receives_new_job_after_end_of_queue_is_lost(tmp_path):
    async def fetch_payloads(jetstream, count):
        subscription = await jetstream.pull_subscribe("key.*", durable="worker", stream=STREAM)
        return [message.data for message in await subscription.fetch(count)]

    with SupervisedBroker(tmp_path) as broker:
        broker.create_stream(retention="workqueue")
        broker.write_keys(range(4))
        broker.call(lambda jetstream: fetch_payloads(jetstream, 4))
    (block_path,) = files.list_block_files(tmp_path)
    block_path.write_bytes(block_path.read_bytes()[:-2000] + bytes(2000))
    with SupervisedBroker(tmp_path) as broker:
        broker.write_keys([9])
        assert broker.call(lambda jetstream: fetch_payloads(jetstream, 3)) == list(map(make_payload, [0, 1, 9]))


def test_broker_syncs_every_write_or_supervisor_syncs_changed_blocks(tmp_path, monkeypatch):
    synced_paths = []
    monkeypatch.setattr(files, "sync_path", synced_paths.append)
    monkeypatch.setattr(broker_monitor, "SYNC_INTERVAL_S", 0.02)
    with SupervisedBroker(tmp_path) as broker:
        broker.create_stream()
        if "sync_interval: always" in (tmp_path / "broker.conf").read_text():
            return
        (block_path,) = files.list_block_files(tmp_path)
        wait_until(lambda: str(block_path.parent) in synced_paths, "the new directory to be synced")
        synced_paths.clear()
        broker.write_keys([1])
        wait_until(lambda: str(block_path) in synced_paths, "the block to be synced")


def test_broker_memory_limit_is_not_fixed_at_start(tmp_path, monkeypatch):
    monkeypatch.delenv("GOMEMLIMIT", raising=False)
    with SupervisedBroker(tmp_path) as broker:
        assert "GOMEMLIMIT" not in psutil.Process(broker.child.process.pid).environ()


def test_frozen_broker_is_restarted(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "BLOCKED_TIMEOUT_S", 0.1)
    monkeypatch.setattr(EmbeddedBroker, "restart_signal", signal.SIGKILL)
    with SupervisedBroker(tmp_path) as broker:
        broker.child.process.send_signal(signal.SIGSTOP)
        broker.wait_for_restart()
        broker.create_stream()


def test_storage_limit_does_not_shrink_on_restart(small_disk):
    with SupervisedBroker(small_disk) as broker:
        broker.create_stream()
        broker.write_keys(range(DISK_BYTES // 2 // len(CHUNK)), lambda _: CHUNK)
    with SupervisedBroker(small_disk) as broker:
        assert broker.fill_store() > DISK_BYTES * 0.7


def test_full_store_accepts_writes_after_purge_by_subject(small_disk, monkeypatch):
    async def try_write(jetstream):
        with contextlib.suppress(APIError):
            return await jetstream.publish("key.1", b"")

    def is_writable():
        if broker.child.get_restart_reason():
            broker.wait_for_restart()
        return broker.call(try_write)

    monkeypatch.setattr(broker_monitor, "_PROBE_INTERVAL_S", 0.05)
    with SupervisedBroker(small_disk) as broker:
        broker.create_stream()
        broker.fill_store()
        for key in range(1000, 1010):
            broker.call(lambda jetstream, key=key: jetstream.purge_stream(STREAM, subject=f"key.{key}"))
        wait_until(is_writable, "the store to accept a write")


def test_broker_deletes_on_full_disk_and_recovers_when_space_is_freed(small_disk):
    with SupervisedBroker(small_disk / "data") as broker:
        broker.create_stream()
        broker.write_keys(range(3))
        fill_disk(small_disk / "filler")
        broker.wait_for_restart()
        broker.fill_store()
        broker.call(lambda jetstream: jetstream.purge_stream(STREAM, subject="key.1"))
        assert broker.list_readable_keys(4) == {0, 2}
        (small_disk / "filler").unlink()
        broker.wait_for_restart()
        broker.write_keys([3])
        assert broker.list_readable_keys(4) == {0, 2, 3}


def test_readiness_fails_while_store_is_full(enter_context, small_disk, small_model, tmp_path):
    (tmp_path / "data").symlink_to(small_disk)
    stack = enter_context(Stack(tmp_path, enter_context(MockVllmEngine(small_model))))

    async def call_broker(operation):
        async with await nats.connect(stack.broker_url) as connection:
            await operation(connection.jetstream())

    async def fill_store(jetstream):
        await jetstream.add_stream(name=STREAM, subjects=["key"])
        with pytest.raises(APIError):
            while True:
                await jetstream.publish("key", CHUNK)

    asyncio.run(call_broker(fill_store))
    wait_until(lambda: "cannot store more" in stack.http.get("/health/ready").text, "readiness to fail")
    assert stack.get_status("/health/ready") == 503
    assert os.statvfs(small_disk).f_bavail > 0
    asyncio.run(call_broker(lambda jetstream: jetstream.purge_stream(STREAM, seq=5)))
    stack.wait_until_ready()

    upload = {"files": {"file": ("large.txt", b"a" * 8 * len(CHUNK))}, "data": {"purpose": "user_data"}}
    assert stack.http.post("/v1/files", **upload).status_code == 507
    assert stack.client.responses.create(model="scripted", input="Hi").output_text == "Hello there."


def test_old_broker_is_not_started_on_store_of_newer_broker(tmp_path, monkeypatch):
    monkeypatch.setattr(broker_module, "read_broker_version", lambda executable: (2, 9))
    block_directory = tmp_path / "jetstream" / "$G" / "streams" / STREAM / "msgs"
    block_directory.mkdir(parents=True)
    for name in ("1.blk", "index.db"):
        (block_directory / name).touch()
    with pytest.raises(SystemExit, match="would lose data"):
        SupervisedBroker(tmp_path)
