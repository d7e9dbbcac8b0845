"""Item references, conversations and opaque reasoning content."""

from itertools import islice

import openai
import pytest
from openai.types.conversations import Conversation, ConversationItemList

from tests.support.messages import FIND_TOOL, dump_output_items, make_item_reference, make_user_message
from tests.support.model_output import REASONING_BLOCK, format_tool_call
from tests.support.raw_http import assert_error_response
from tests.support.recorded_request import are_prompts_prefix_chained
from tests.support.response_parsing import parse_strict_json


def get_item_texts(items):
    return [item.content[0].text for item in items]


def test_item_reference_resolves_to_stored_item(create_valid_response, engine):
    first_response = create_valid_response("Hi")
    create_valid_response(
        [make_user_message("Hi"), make_item_reference(first_response.output[0]), make_user_message("More.")]
    )
    create_valid_response("More.", previous_response_id=first_response.id)
    assert engine.requests[1].prompt == engine.last_request.prompt


def test_item_reference_resolves_once_when_later_response_contains_copy(create_valid_response, engine):
    engine.set_response("Unique.")
    first_response = create_valid_response("Hi")
    engine.set_response("Other.")
    second_response = create_valid_response(
        [make_user_message("Hi"), *dump_output_items(first_response), make_user_message("More.")]
    )
    create_valid_response(
        [
            make_user_message("Hi"),
            make_item_reference(first_response.output[0]),
            make_user_message("More."),
            make_item_reference(second_response.output[0]),
            make_user_message("Again."),
        ]
    )
    assert engine.last_request.prompt.count("Unique.") == 1


def test_item_reference_is_rejected_when_item_is_unstored_or_deleted(create_valid_response, post, client):
    unstored_response = create_valid_response("Hi", store=False)
    deleted_response = create_valid_response("Hi")
    later_response = create_valid_response(
        [make_user_message("Hi"), make_item_reference(deleted_response.output[0]), make_user_message("More.")]
    )
    client.responses.delete(deleted_response.id)
    for missing_response in (unstored_response, deleted_response):
        items = [
            make_user_message("Hi"),
            make_item_reference(missing_response.output[0]),
            make_item_reference(later_response.output[0]),
        ]
        assert assert_error_response(post("/v1/responses", input=items), 400)["code"] == "item_not_found"


def test_reasoning_is_restored_from_encrypted_content_only(create_valid_response, engine, stream):
    fields = {"tools": [FIND_TOOL], "store": False, "include": ["reasoning.encrypted_content"], "stream": stream}
    engine.set_response(REASONING_BLOCK + format_tool_call("find", q="oak"))
    reasoning_item, call_item = dump_output_items(create_valid_response("Oak?", **fields))
    opaque_reasoning = {"type": "reasoning", "summary": [], "encrypted_content": reasoning_item["encrypted_content"]}
    create_valid_response(
        [make_user_message("Oak?"), opaque_reasoning, call_item, {"call_id": call_item["call_id"], "output": "Found."}],
        **fields,
    )
    assert "Let me see." in engine.last_request.prompt


def test_conversation_supports_create_retrieve_update_and_delete(stack, client):
    conversation = parse_strict_json(Conversation, stack.http.post("/v1/conversations", json={"metadata": {"a": "1"}}))
    assert client.conversations.retrieve(conversation.id) == conversation
    assert client.conversations.update(conversation.id, metadata={"b": "2"}).metadata == {"b": "2"}
    assert client.conversations.delete(conversation.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.conversations.items.list(conversation.id)


def test_conversation_deletion_removes_items_from_broker(stack, client):
    def get_stored_bytes():
        return stack.jetstream.get_streams()["KV_tokenbus_responses"].state.bytes

    initial_bytes = get_stored_bytes()
    client.conversations.delete(client.conversations.create(items=[make_user_message("secret " * 20_000)]).id)
    assert get_stored_bytes() < initial_bytes + 10_000


def test_conversation_items_support_pagination_retrieval_and_deletion(create_valid_response, client, engine):
    conversation_id = client.conversations.create(items=[make_user_message("one"), make_user_message("two")]).id
    items = client.conversations.items
    added_item, _ = items.create(
        conversation_id, items=[{"role": "assistant", "content": "three"}, make_user_message("four")]
    ).data
    assert get_item_texts(items.list(conversation_id, limit=3)) == ["four", "three", "two", "one"]
    assert items.retrieve(added_item.id, conversation_id=conversation_id) == added_item
    create_valid_response("five", conversation=conversation_id)
    items.delete(added_item.id, conversation_id=conversation_id)
    create_valid_response("six", conversation=conversation_id)
    assert ["three" in request.prompt for request in engine.requests] == [True, False]


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"store": False}, {"stream": True, "background": True}])
def test_response_reads_and_extends_conversation(create_valid_response, stack, client, engine, fields):
    conversation_id = client.conversations.create().id
    engine.set_response(REASONING_BLOCK + format_tool_call("find", q="oak"))
    first_response = create_valid_response("Oak?", conversation={"id": conversation_id}, tools=[FIND_TOOL], **fields)
    engine.set_response("An oak.")
    create_valid_response(
        [{"call_id": first_response.output[1].call_id, "output": "Found."}],
        conversation=conversation_id,
        tools=[FIND_TOOL],
    )
    assert first_response.conversation.id == conversation_id
    assert are_prompts_prefix_chained(engine.requests)
    listed_items = parse_strict_json(
        ConversationItemList, stack.http.get(f"/v1/conversations/{conversation_id}/items?order=asc")
    ).data
    assert [item.type for item in listed_items] == [
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "message",
    ]


def test_item_reference_is_resolved_when_added_to_conversation(create_valid_response, client):
    response = create_valid_response("Hi")
    conversation_id = client.conversations.create(items=[make_item_reference(response.output[0])]).id
    client.responses.delete(response.id)
    with pytest.raises(openai.BadRequestError):
        client.conversations.items.create(conversation_id, items=[make_item_reference(response.output[0])])
    assert get_item_texts(client.conversations.items.list(conversation_id)) == ["Hello there."]


def test_conversation_and_items_are_not_found_for_other_tenant(
    create_valid_response, client, other_tenant_client, engine
):
    conversation_id = client.conversations.create().id
    (item,) = create_valid_response("Hi", conversation=conversation_id).output
    # This request makes the workers cache both the conversation and the item.
    create_valid_response([make_user_message("Hi"), make_item_reference(item)], conversation=conversation_id)
    other_tenant_conversations = other_tenant_client.conversations
    for send_request in (
        lambda: other_tenant_conversations.retrieve(conversation_id),
        lambda: other_tenant_conversations.update(conversation_id, metadata={}),
        lambda: other_tenant_conversations.delete(conversation_id),
        lambda: other_tenant_conversations.items.list(conversation_id),
        lambda: other_tenant_conversations.items.create(conversation_id, items=[make_user_message("Hi")]),
        lambda: other_tenant_conversations.items.retrieve(item.id, conversation_id=conversation_id),
        lambda: other_tenant_conversations.items.delete(item.id, conversation_id=conversation_id),
        lambda: other_tenant_conversations.create(items=[make_item_reference(item)]),
        lambda: other_tenant_client.responses.create(model=engine.name, input="Hi", conversation=conversation_id),
        lambda: other_tenant_client.responses.create(model=engine.name, input=[make_item_reference(item)]),
    ):
        with pytest.raises(openai.APIStatusError, match="was not found"):
            send_request()
    assert len(engine.requests) == 2


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_conversation_items_with_duplicate_ids_are_each_listed_once(client, order):
    items = [make_user_message(str(index)) | {"id": item_id} for index, item_id in enumerate("abaacab")]
    conversation_id = client.conversations.create(items=items).id
    listed_items = islice(client.conversations.items.list(conversation_id, limit=2, order=order), 20)
    assert sorted(get_item_texts(listed_items)) == list("0123456")


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("", {}, "metadata"),
        ("", {"metadata": {}, "items": [make_user_message("Hi")]}, "items"),
        ("/items", make_user_message("Hi"), "items"),
    ],
)
def test_conversation_update_is_rejected_when_body_would_lose_data(stack, client, path, body, param):
    conversation = client.conversations.create(metadata={"a": "1"})
    error_response = stack.http.post(f"/v1/conversations/{conversation.id}{path}", json=body)
    assert assert_error_response(error_response, 400)["param"] == param
    assert client.conversations.retrieve(conversation.id) == conversation


def test_repeated_item_reference_adds_item_once(create_valid_response, client):
    conversation_id = client.conversations.create(
        items=[make_item_reference(create_valid_response("Hi").output[0])] * 3
    ).id
    assert get_item_texts(client.conversations.items.list(conversation_id)) == ["Hello there."]


@pytest.mark.parametrize("fields", [{}, {"context_management": [{"type": "compaction"}]}])
def test_tool_choice_accepts_tool_added_in_earlier_turn(create_valid_response, post, engine, stream, fields):
    first_response = create_valid_response(
        [{"type": "additional_tools", "role": "developer", "tools": [FIND_TOOL]}, make_user_message("Hi")]
    )
    engine.set_response(format_tool_call("find", q="oak"))
    fields = {"previous_response_id": first_response.id, "stream": stream, **fields}
    assert (
        create_valid_response("Oak?", tool_choice={"type": "function", "name": "find"}, **fields).output[0].name
        == "find"
    )
    error_response = post(
        "/v1/responses", input="Oak?", tool_choice={"type": "function", "name": "unknown_tool"}, **fields
    )
    assert assert_error_response(error_response, 400)["param"] == "tool_choice"


def test_continuation_of_conversation_response_includes_only_earlier_items(create_valid_response, client, engine, post):
    conversation_id = client.conversations.create(items=[make_user_message("Earlier.")]).id
    middle_response = create_valid_response("Middle.", conversation=conversation_id)
    create_valid_response("Later.", conversation=conversation_id)
    create_valid_response("Branch.", previous_response_id=middle_response.id)
    expected_counts = {"Earlier.": 1, "Middle.": 1, "Later.": 0, "Branch.": 1}
    assert {text: engine.last_request.prompt.count(text) for text in expected_counts} == expected_counts
    client.conversations.delete(conversation_id)
    error_response = post("/v1/responses", input="Hi", previous_response_id=middle_response.id)
    assert conversation_id in assert_error_response(error_response, 404)["message"]


def test_conversation_keeps_referenced_item_after_source_response_is_deleted(create_valid_response, client, engine):
    engine.set_response("Unique.")
    source_response = create_valid_response("Hi")
    conversation_id = client.conversations.create().id
    engine.set_response("Other.")
    create_valid_response(
        [make_user_message("Hi"), make_item_reference(source_response.output[0]), make_user_message("More.")],
        conversation=conversation_id,
    )
    client.responses.delete(source_response.id)
    create_valid_response("Again.", conversation=conversation_id)
    assert engine.last_request.prompt.count("Unique.") == 1


def test_conversation_storage_grows_linearly_with_item_count(client, stack):
    conversation_id = client.conversations.create().id
    byte_counts = [stack.jetstream.get_total_bytes()]
    for _ in range(3):
        for number in range(64):
            client.conversations.items.create(conversation_id, items=[make_user_message(f"Item {number}")])
        byte_counts.append(stack.jetstream.get_total_bytes())
    assert byte_counts[3] - byte_counts[2] < 1.5 * (byte_counts[1] - byte_counts[0])
    assert len(list(client.conversations.items.list(conversation_id, limit=100))) == 192
