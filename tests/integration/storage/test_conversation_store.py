"""The cost, races and sweeps of the stores, which HTTP requests cannot reproduce deterministically."""

import asyncio
import time

import msgspec
import pytest

from tests.support.broker import run_broker
from tokenbus.bus.connection import Connection
from tokenbus.ingress import item_pages
from tokenbus.ingress.item_pages import ItemPaginator
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.ids import generate_id, generate_ordered_id, generate_response_id
from tokenbus.schemas.request import ChatInput, RequestParams
from tokenbus.schemas.settings import Settings
from tokenbus.schemas.stored.items import Message, assign_item_ids
from tokenbus.schemas.stored.responses import Conversation, StoredResponse, StoredTurn
from tokenbus.storage import keys
from tokenbus.storage.conversations import ConversationStore
from tokenbus.storage.kv_store import KeyValueStore
from tokenbus.storage.stores import Stores
from tokenbus.storage.sweeper import Sweep
from tokenbus.storage.turn_sources import ConversationTurns

HOUR_S = 3600


@pytest.fixture(scope="module")
def broker_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("broker")


@pytest.fixture(scope="module")
def broker(broker_directory):
    with run_broker(broker_directory) as url:
        yield url


@pytest.fixture
def run_scenario(broker):
    """`run_scenario(function)` awaits `function(stores, connection, tenant)` for a new tenant."""

    async def connect_and_run(function):
        connection = Connection("ingress", Settings())
        await connection.open(broker)
        try:
            stores = Stores(connection, retention_s=None)
            await stores.responses.ensure_buckets()
            await function(stores, connection, generate_id("tenant"))
        finally:
            await connection.close()

    return lambda function: asyncio.run(connect_and_run(function))


def make_turn(*texts, created=0):
    turn_id = generate_response_id(None)
    items = assign_item_ids([Message("user", text) for text in texts], turn_id)
    return StoredTurn(id=turn_id, created=created, parent_id=None, input=items)


def make_response(text, parent=None, age_s=0, **fields):
    parent_id = parent.id if parent else None
    return StoredResponse(
        id=generate_response_id(parent_id),
        created=time.time() - age_s,
        parent_id=parent_id,
        input=[Message("user", text)],
        body=b"{}",
        **fields,
    )


async def create_conversation(stores, tenant, turns):
    conversation_id = (await stores.conversations.create(tenant, {})).id
    for turn in turns:
        await stores.conversations.append_turn(tenant, conversation_id, turn)
    return conversation_id


async def load_page(stores, tenant, conversation_id, *, limit, after=None):
    snapshot = await stores.conversations.get(tenant, conversation_id)
    turns = ConversationTurns(stores.conversations, snapshot, is_descending=True)
    return await ItemPaginator(turns).load_page(limit=limit, after=after)


async def load_history_texts(stores, tenant, **fields):
    params = RequestParams(id="", tenant=tenant, created=time.time(), model="", encoder_options=None, store=True)
    items, _ = await stores.history.load_history(params, ChatInput([], **fields), stores.responses.retention_s)
    return [item.content for item in items]


async def run_sweep(stores, delay_s):
    await Sweep(stores.responses, stores.conversations, policy=stores.responses.policy, now=time.time() + delay_s).run()


def is_on_disk(directory, text):
    return any(text.encode() in path.read_bytes() for path in directory.rglob("*.blk"))


def test_broker_traffic_per_operation_does_not_grow_with_turn_count(run_scenario):
    async def run(stores, connection, tenant):
        async def measure_bytes(operation):
            statistics = connection.nats.stats
            initial_bytes = statistics["in_bytes"] + statistics["out_bytes"]
            await operation
            return statistics["in_bytes"] + statistics["out_bytes"] - initial_bytes

        byte_counts = []
        for turn_count in (8, 40):
            turns = [make_turn("x" * 1000) for _ in range(turn_count)]
            conversation_id = await create_conversation(stores, tenant, turns)
            item_id = turns[turn_count // 2].input[0].id
            operations = [
                stores.conversations.append_turn(tenant, conversation_id, make_turn("x")),
                load_page(stores, tenant, conversation_id, limit=1),
                load_page(stores, tenant, conversation_id, limit=1, after=item_id),
                stores.conversations.delete_item(tenant, conversation_id, item_id),
            ]
            byte_counts.append([await measure_bytes(operation) for operation in operations])
        assert all(large < 1.2 * small for small, large in zip(*byte_counts, strict=True))

    run_scenario(run)


def test_concurrent_appends_from_two_processes_store_each_turn_once(run_scenario):
    async def run(stores, connection, tenant):
        conversation_id = await create_conversation(stores, tenant, [])
        other_store = ConversationStore(stores.responses.bucket, connection.start_task)
        texts = [f"{index:02}" for index in range(20)]
        turns = [make_turn(text) for text in texts]
        appends = [stores.conversations.append_turn(tenant, conversation_id, turn) for turn in turns[:15]]
        appends += [other_store.append_turn(tenant, conversation_id, turn) for turn in reversed(turns[5:])]
        await asyncio.gather(*appends)
        assert sorted(await load_history_texts(stores, tenant, conversation_id=conversation_id)) == texts

    run_scenario(run)


def test_page_ends_at_size_limit(run_scenario, monkeypatch):
    monkeypatch.setattr(item_pages, "MAX_PAGE_BYTES", 1500)

    async def run(stores, _, tenant):
        conversation_id = await create_conversation(stores, tenant, [make_turn("x" * 1000) for _ in range(3)])
        page = await load_page(stores, tenant, conversation_id, limit=100)
        assert (len(page["data"]), page["has_more"]) == (2, True)
        page = await load_page(stores, tenant, conversation_id, limit=100, after=page["last_id"])
        assert (len(page["data"]), page["has_more"]) == (1, False)

    run_scenario(run)


def test_released_conversation_is_paged_edited_and_continued_by_position(run_scenario):
    async def run(stores, _, tenant):
        response = make_response("parent")
        # The clock of the first turn's ingress was ahead, and that of the last one's was behind.
        turns = [make_turn("before", created=time.time() + 2), response, make_turn("after")]
        turns[0].input.append(Message("user", "custom", id="custom"))
        turn_keys = [f"{turns[0].id}-0a1b2c3d", turns[1].id, turns[2].id]
        record = Conversation(id=generate_ordered_id("conv_"), created=0, last_used_at=time.time(), turn_keys=turn_keys)
        conversation_keys = keys.ConversationKeys(tenant, record.id)
        bucket = stores.responses.bucket
        await bucket.put(conversation_keys.record_key, msgspec.msgpack.encode(record))
        for turn_key, turn in zip(turn_keys, turns, strict=True):
            await bucket.put(conversation_keys.make_listed_turn_key(turn_key), msgspec.msgpack.encode(turn))
        response.conversation_id = record.id
        await stores.responses.put(tenant, response, b"")

        assert await load_history_texts(stores, tenant, previous_response_id=response.id) == [
            "before",
            "custom",
            "parent",
        ]
        page = await load_page(stores, tenant, record.id, limit=5, after="custom")
        assert page["last_id"] == turns[0].input[0].id
        await stores.conversations.delete_item(tenant, record.id, "custom")
        await stores.conversations.append_turn(tenant, record.id, make_turn("new"))
        texts = await load_history_texts(stores, tenant, conversation_id=record.id)
        assert texts == ["before", "parent", "after", "new"]

    run_scenario(run)


def test_deletes_work_and_invalidate_caches_when_every_write_fails(run_scenario, monkeypatch):
    async def reject_write(*_):
        raise ApiError(507, "storage_full", "The broker cannot store more.")

    async def run(stores, _, tenant):
        chain = [make_response("0")]
        for text in "12":
            chain.append(make_response(text, chain[-1]))
        for response in chain:
            await stores.responses.put(tenant, response, b"")
        turns = [make_turn("keep"), make_turn("drop")]
        conversation_id = await create_conversation(stores, tenant, turns)
        for _ in range(2):
            assert await load_history_texts(stores, tenant, previous_response_id=chain[2].id) == list("012")
            assert await load_history_texts(stores, tenant, conversation_id=conversation_id) == ["keep", "drop"]
        monkeypatch.setattr(KeyValueStore, "_write_entry", reject_write)
        monkeypatch.setattr(KeyValueStore, "_compare_and_swap", reject_write)

        assert await stores.responses.delete(tenant, chain[0].id)
        with pytest.raises(ApiError, match=chain[0].id):
            await load_history_texts(stores, tenant, previous_response_id=chain[2].id)
        await stores.conversations.delete_item(tenant, conversation_id, turns[1].input[0].id)
        assert await load_history_texts(stores, tenant, conversation_id=conversation_id) == ["keep"]
        await stores.conversations.delete(tenant, conversation_id)
        assert await stores.conversations.find(tenant, conversation_id) is None

    run_scenario(run)


def test_delete_erases_all_revisions_and_chunks_without_purge(run_scenario, broker_directory):
    async def run(stores, connection, tenant):
        connection.jetstream.purge_stream = None
        bucket = stores.responses.events_bucket
        await bucket.put(tenant, tenant.encode() * 30_000)
        revision = await bucket.put(tenant, tenant.encode())
        await bucket.put(tenant, tenant.encode() * 30_000, revision)
        await bucket.get(tenant, renew_before=time.time() + 1)
        assert is_on_disk(broker_directory, tenant)
        assert await bucket.delete(tenant)
        assert not await bucket.delete(tenant)
        assert not is_on_disk(broker_directory, tenant)

    run_scenario(run)


def test_delete_purges_key_in_bucket_that_denies_deletes(run_scenario):
    async def run(_, connection, tenant):
        await connection.jetstream.create_key_value(bucket="released", direct=False)
        bucket = KeyValueStore(connection, "released", HOUR_S)
        for key in ("a", "b", "a"):
            await bucket.put(key, b"value")
        assert await bucket.delete("a")
        assert [message.key async for message in bucket.scan_messages()] == ["b"]

    run_scenario(run)


def test_sweep_erases_unneeded_records_within_an_hour(run_scenario, broker_directory):
    async def run(stores, _, tenant):
        policy = stores.responses.policy
        delay_s = HOUR_S - policy.sweep_interval_s
        ancestor = make_response("kept ancestor", age_s=policy.retention_s)
        child = make_response("kept child", ancestor)
        deleted_response = make_response("deleted")
        await stores.responses.put(tenant, ancestor, b"echo of ancestor")
        await stores.responses.put(tenant, child, b"shared echo")
        await stores.responses.put(tenant, make_response("expired text", age_s=policy.retention_s), b"shared echo")
        await stores.responses.put(tenant, deleted_response, b"orphaned echo")
        await stores.responses.delete(tenant, deleted_response.id)
        await run_sweep(stores, 0)
        assert is_on_disk(broker_directory, "orphaned echo"), "A request in flight may refer to it."

        await run_sweep(stores, delay_s)
        for text in ("expired text", "orphaned echo", "echo of ancestor"):
            assert not is_on_disk(broker_directory, text)
        assert await stores.responses.load_echo(tenant, child) == b"shared echo"
        texts = await load_history_texts(stores, tenant, previous_response_id=child.id)
        assert texts == ["kept ancestor", "kept child"]

    run_scenario(run)


def test_sweep_renews_live_conversation_and_erases_expired_one(run_scenario, broker_directory):
    async def run(stores, connection, tenant):
        bucket = stores.responses.bucket
        await connection.jetstream.purge_stream(f"KV_{bucket.name}")
        policy = stores.responses.policy
        conversation_id = await create_conversation(stores, tenant, [make_turn("idle text")])
        turn_key = keys.ConversationKeys(tenant, conversation_id).make_turn_key(0)
        revision = await bucket.get_revision(turn_key)
        await run_sweep(stores, policy.renewal_age_s + 1)
        assert await bucket.get_revision(turn_key) > revision
        assert await load_history_texts(stores, tenant, conversation_id=conversation_id) == ["idle text"]

        await run_sweep(stores, policy.retention_s + HOUR_S - policy.sweep_interval_s)
        assert not is_on_disk(broker_directory, "idle text")
        assert [message async for message in bucket.scan_messages()] == []

    run_scenario(run)
