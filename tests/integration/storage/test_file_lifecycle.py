"""The expiry, pinning and erasure of files and batches, on a broker without workers."""

import asyncio
import io
import time
from secrets import token_hex

import msgspec
import pytest

from tests.integration.storage.test_stored_formats import open_connection
from tests.support.batches import make_batch_file, make_request_bodies
from tests.support.jetstream import JetStreamInspector
from tokenbus.bus.subjects import BATCHES_BUCKET, FILES_BUCKET
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.ids import generate_ordered_id
from tokenbus.schemas.settings import Settings
from tokenbus.schemas.stored.batches import Batch, BatchLine
from tokenbus.storage.batch_cleanup import ORPHAN_GRACE_PERIOD_S, clean_up_batches
from tokenbus.storage.batches import BatchStore
from tokenbus.storage.files import FileStore
from tokenbus.storage.job_queue import JobQueue
from tokenbus.storage.kv_store import make_key
from tokenbus.workers.jobs.validation import validate_batch

TENANT = "a"
DAY_S = 86400
BATCHES_STREAM = f"KV_{BATCHES_BUCKET}"
FILES_STREAM = f"OBJ_{FILES_BUCKET}"


@pytest.fixture
def run_with_store(broker):
    """Return a function that runs `scenario(store, jetstream)` on a new connection."""

    async def run_scenario(scenario):
        async with open_connection(broker) as connection:
            return await scenario(BatchStore(FileStore(connection), JobQueue(connection)), connection.jetstream)

    return lambda scenario: asyncio.run(run_scenario(scenario))


async def store_file(store, content=b"x", *, purpose="batch", retention_s=None, is_published=True):
    file = await store.files.upload(
        TENANT, io.BytesIO(content), name="n", purpose=purpose, media_type="text/plain", retention_s=retention_s
    )
    if is_published:
        await store.files.publish(TENANT, file)
    return file


def make_batch(file, id_prefix="batch_"):
    now = int(time.time())
    return Batch(
        id=generate_ordered_id(id_prefix),
        endpoint="/v1/responses",
        input_file_id=file.id,
        completion_window="24h",
        created=now,
        expires=now + DAY_S,
    )


def is_on_disk(directory, text):
    return any(text in path.read_bytes() for path in directory.rglob("*.blk"))


def test_cleanup_keeps_only_files_without_expiry(run_with_store, broker):
    async def run_scenario(store, _):
        kept_file = await store_file(store, purpose="user_data")
        await store_file(store, purpose="user_data", retention_s=30 * DAY_S)
        batch = make_batch(await store_file(store))
        await store.create(TENANT, batch)
        await store.put_shards(TENANT, batch.id, [[BatchLine(1, "a", b"{}")]])
        await clean_up_batches(store, now=time.time() + 29 * DAY_S)
        assert len(await store.files.list_ids(TENANT)) == 3
        assert await store.load_shard(TENANT, batch.id, 0)
        await clean_up_batches(store, now=time.time() + 31 * DAY_S)
        assert await store.files.list_ids(TENANT) == [kept_file.id]
        assert await store.files.has_content(TENANT, kept_file.id)

    run_with_store(run_scenario)
    streams = JetStreamInspector(broker).get_streams()
    assert (streams[BATCHES_STREAM].state.messages, streams[FILES_STREAM].state.messages) == (1, 2)


def test_cleanup_erases_interrupted_writes_after_grace_period_and_keeps_message_batch_results(run_with_store, tmp_path):
    texts = [token_hex(16).encode() for _ in range(3)]

    async def run_scenario(store, jetstream):
        await store_file(store, texts[0], is_published=False)
        await jetstream.publish(f"$O.{FILES_BUCKET}.C.interrupted", texts[1])
        pinned_file = await store_file(store, texts[2])
        await store.files.add_pin(TENANT, pinned_file.id, generate_ordered_id("batch_"))
        await store.files.delete(TENANT, pinned_file.id)
        results_file = await store_file(store, purpose="batch_output", is_published=False)
        batch = make_batch(results_file, "msgbatch_")
        batch = msgspec.structs.replace(batch, status="completed", shard_count=1, output_file=results_file)
        await store.complete_creation(TENANT, batch)

        await clean_up_batches(store, now=time.time())
        assert all(is_on_disk(tmp_path, text) for text in texts)
        await clean_up_batches(store, now=time.time() + 2 * ORPHAN_GRACE_PERIOD_S)
        assert not any(is_on_disk(tmp_path, text) for text in texts)
        assert await store.files.has_content(TENANT, results_file.id)
        await clean_up_batches(store, now=time.time() + 31 * DAY_S)
        assert not await store.files.has_content(TENANT, results_file.id)

    run_with_store(run_scenario)


def test_deleted_input_file_is_erased_when_its_last_batch_has_read_it(run_with_store):
    async def run_scenario(store, _):
        file = await store_file(store)
        batches = [make_batch(file), make_batch(file)]
        for batch in batches:
            await store.create(TENANT, batch)
        await store.files.delete(TENANT, file.id)
        with pytest.raises(ApiError, match="No file has the id"):
            await store.create(TENANT, make_batch(file))
        for batch in batches:
            assert await store.files.has_content(TENANT, file.id)
            await store.release_input_file(TENANT, batch)
        assert not await store.files.has_content(TENANT, file.id)

    run_with_store(run_scenario)


def test_file_and_work_state_are_erased_without_a_write(run_with_store, tmp_path):
    text = token_hex(16).encode()

    async def run_scenario(store, jetstream):
        await store_file(store)  # The broker removes a block only if it is empty.
        file = await store_file(store, text * 20_000)
        await store.put_shards(TENANT, "batch_1", [[BatchLine(1, "a", text * 20_000)]])
        await store_file(store)
        for stream_name in (BATCHES_STREAM, FILES_STREAM):
            stream_info = await jetstream.stream_info(stream_name)
            await jetstream.update_stream(stream_info.config.evolve(max_msg_size=1))  # Rejects every write.
        await store.files.delete(TENANT, file.id)
        await store.delete_work_state(TENANT, "batch_1")

    run_with_store(run_scenario)
    assert not is_on_disk(tmp_path, text)


def test_upload_that_does_not_fit_frees_its_space(run_with_store):
    async def run_scenario(store, jetstream):
        file = await store_file(store)
        object_store = await jetstream.object_store(FILES_BUCKET)
        assert (await object_store.get(make_key(TENANT, file.id))).data == b"x"  # Verifies the digest too.
        stream_info = await jetstream.stream_info(FILES_STREAM)
        await jetstream.update_stream(stream_info.config.evolve(max_bytes=500_000))
        used_bytes = (await jetstream.account_info()).storage
        with pytest.raises(ApiError, match="cannot store more"):
            await store_file(store, bytes(600_000))
        assert (await jetstream.account_info()).storage == used_bytes

    run_with_store(run_scenario)


def test_batch_that_does_not_fit_fails_and_frees_its_shards(run_with_store):
    async def run_scenario(store, jetstream):
        batch = make_batch(await store_file(store, make_batch_file(make_request_bodies(4, "x" * 200_000))))
        await store.create(TENANT, batch)
        stream_info = await jetstream.stream_info(BATCHES_STREAM)
        await jetstream.update_stream(stream_info.config.evolve(max_bytes=500_000))
        await validate_batch(store, TENANT, batch, settings=Settings())
        batch = await store.find(TENANT, batch.id)
        assert (batch.status, batch.errors[0].code) == ("failed", "storage_exhausted")
        assert (await jetstream.stream_info(BATCHES_STREAM)).state.bytes < 10_000

    run_with_store(run_scenario)


def test_cleanup_removes_ttls_that_earlier_release_has_set(run_with_store, broker):
    async def run_scenario(store, jetstream):
        await jetstream.create_object_store(FILES_BUCKET, ttl=38 * DAY_S)
        await store.files.metadata_bucket.ensure_bucket()
        stream_info = await jetstream.stream_info(BATCHES_STREAM)
        await jetstream.update_stream(stream_info.config.evolve(max_age=38 * DAY_S))
        await clean_up_batches(store, now=time.time())

    run_with_store(run_scenario)
    streams = JetStreamInspector(broker).get_streams()
    assert not streams[BATCHES_STREAM].config.max_age and not streams[FILES_STREAM].config.max_age
