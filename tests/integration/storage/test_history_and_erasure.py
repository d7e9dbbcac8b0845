"""A continuation has exactly its parent's history, and deleted text leaves the disk."""

import re
from secrets import token_hex

import pytest

from tests.support.batches import wait_for_response_end
from tests.support.script import Latch
from tests.support.waiting import wait_until
from tokenbus.storage.conversations import MAX_INLINE_ERASED_TURNS


def make_user_message(text):
    return {"role": "user", "content": text}


def is_on_disk(stack, text):
    try:
        return any(text.encode() in path.read_bytes() for path in stack.data_dir.rglob("*.blk"))
    except FileNotFoundError:  # The broker has removed an empty block.
        return is_on_disk(stack, text)


@pytest.mark.parametrize("is_background", [False, True])
def test_continuation_omits_turn_that_overlapped_its_parent(create_response, client, engine, is_background):
    conversation_id = client.conversations.create(items=[make_user_message("first")]).id
    streams = []
    latches = {"overlapping": Latch(), "parent": Latch()}
    for text, latch in latches.items():
        engine.set_response(["One", latch, " two."], prompt_contains=f"user\n{text}")
        streams.append(create_response(text, conversation=conversation_id, stream=True, background=is_background))
        next(event for event in streams[-1] if event.type.endswith(".delta"))
    for latch, stream in zip(latches.values(), streams, strict=True):
        latch.release()
        *_, last_event = stream
    child = create_response("child", after=last_event.response)

    assert re.findall(r"user\n(\w+)", engine.last_request.prompt) == ["first", "parent", "child"]
    items = client.responses.input_items.list(child.id, limit=1)
    assert [item.content[0].text for item in items] == ["child", "One two.", "parent", "first"]


@pytest.mark.parametrize("is_background", [False, True])
def test_deleted_response_leaves_disk(create_response, stack, client, engine, is_background):
    secret = token_hex(8)
    engine.set_response(secret)
    response = wait_for_response_end(client, create_response(secret, background=is_background))
    assert is_on_disk(stack, secret)
    client.responses.delete(response.id)
    wait_until(lambda: not is_on_disk(stack, secret), "the response to be erased")


def test_deleted_item_metadata_and_conversation_leave_disk(stack, client):
    item_text, metadata_value, turn_text = (token_hex(8) for _ in range(3))
    conversations = client.conversations
    items = [make_user_message(turn_text), make_user_message(item_text)]
    conversation_id = conversations.create(items=items, metadata={"key": metadata_value}).id
    conversations.items.delete(conversations.items.list(conversation_id).first_id, conversation_id=conversation_id)
    conversations.update(conversation_id, metadata={})
    assert [is_on_disk(stack, text) for text in (item_text, metadata_value, turn_text)] == [False, False, True]

    for _ in range(MAX_INLINE_ERASED_TURNS):
        conversations.items.create(conversation_id, items=items[:1])
    conversations.delete(conversation_id)
    wait_until(lambda: not is_on_disk(stack, turn_text), "the turns to be erased")
