"""The Conversations API."""

import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response

from tokenbus.apis.decoding import MAX_LIST_LENGTH, BodyDecoder, Unsupported
from tokenbus.apis.responses.body import Metadata
from tokenbus.apis.responses.item_decoder import InputItem, parse_items
from tokenbus.apis.responses.item_encoder import encode_items
from tokenbus.ingress.http_responses import Tenant, make_json_response
from tokenbus.ingress.item_pages import ItemPaginator
from tokenbus.ingress.pagination import LIST_ROUTE_DEPENDENCIES, Limit, Order, make_list_object
from tokenbus.ingress.request_body import read_json_body
from tokenbus.schemas.errors import make_not_found_error
from tokenbus.schemas.ids import generate_response_id
from tokenbus.schemas.stored.items import assign_item_ids
from tokenbus.schemas.stored.responses import Conversation, StoredTurn
from tokenbus.storage.conversations import ConversationStore
from tokenbus.storage.history import HistoryLoader
from tokenbus.storage.responses import ResponseStore
from tokenbus.storage.turn_sources import ConversationTurns


class ConversationCreateBody(msgspec.Struct):
    items: Annotated[list[InputItem], MAX_LIST_LENGTH] | None = None
    metadata: Metadata | None = None


class ConversationUpdateBody(msgspec.Struct):
    metadata: Metadata | None

    items: Unsupported = None


class ItemCreateBody(msgspec.Struct):
    items: Annotated[list[InputItem], MAX_LIST_LENGTH]


_CREATE_DECODER = BodyDecoder(ConversationCreateBody)
_UPDATE_DECODER = BodyDecoder(ConversationUpdateBody)
_ITEMS_DECODER = BodyDecoder(ItemCreateBody)


def create_conversation_router(
    *, conversations: ConversationStore, history: HistoryLoader, responses: ResponseStore
) -> APIRouter:
    router = APIRouter(prefix="/v1/conversations")

    async def build_turn(tenant: str, body: ConversationCreateBody | ItemCreateBody) -> StoredTurn:
        """Resolve item references now: one that failed later would fail every response in the conversation."""
        turn_id = generate_response_id(None)
        now = time.time()
        items = parse_items(body.items, "items")
        input_items = await history.resolve_references(tenant, items, retention_s=responses.retention_s, now=now)
        return StoredTurn(id=turn_id, created=now, parent_id=None, input=assign_item_ids(input_items, turn_id))

    async def open_items(tenant: str, conversation_id: str, order: Order) -> ItemPaginator:
        snapshot = await conversations.get(tenant, conversation_id)
        return ItemPaginator(ConversationTurns(conversations, snapshot, is_descending=order == "desc"))

    @router.post("")
    async def create_conversation(request: Request, tenant: Tenant) -> Response:
        body = await read_json_body(request, _CREATE_DECODER.decode)
        turn = await build_turn(tenant, body)
        conversation = await conversations.create(tenant, body.metadata or {})
        if turn.input:
            await conversations.append_turn(tenant, conversation.id, turn)
        return _make_conversation_response(conversation)

    @router.get("/{conversation_id}")
    async def retrieve_conversation(tenant: Tenant, conversation_id: str) -> Response:
        return _make_conversation_response((await conversations.get(tenant, conversation_id)).record)

    @router.post("/{conversation_id}")
    async def update_conversation(request: Request, tenant: Tenant, conversation_id: str) -> Response:
        metadata = (await read_json_body(request, _UPDATE_DECODER.decode)).metadata or {}
        return _make_conversation_response(await conversations.set_metadata(tenant, conversation_id, metadata))

    @router.delete("/{conversation_id}")
    async def delete_conversation(tenant: Tenant, conversation_id: str) -> Response:
        await conversations.delete(tenant, conversation_id)
        return make_json_response({"id": conversation_id, "object": "conversation.deleted", "deleted": True})

    @router.post("/{conversation_id}/items")
    async def create_items(request: Request, tenant: Tenant, conversation_id: str) -> Response:
        turn = await build_turn(tenant, await read_json_body(request, _ITEMS_DECODER.decode))
        await conversations.append_turn(tenant, conversation_id, turn)
        return make_json_response(make_list_object(encode_items(turn.input), has_more=False))

    @router.get("/{conversation_id}/items", dependencies=LIST_ROUTE_DEPENDENCIES)
    async def list_items(
        tenant: Tenant, conversation_id: str, limit: Limit = 20, after: str | None = None, order: Order = "desc"
    ) -> Response:
        items = await open_items(tenant, conversation_id, order)
        return make_json_response(await items.load_page(limit=limit, after=after))

    @router.get("/{conversation_id}/items/{item_id}")
    async def retrieve_item(tenant: Tenant, conversation_id: str, item_id: str) -> Response:
        items = await open_items(tenant, conversation_id, "asc")
        if item := await items.find_item(item_id):
            return make_json_response(item)
        raise make_not_found_error("item_not_found", item_id)

    @router.delete("/{conversation_id}/items/{item_id}")
    async def delete_item(tenant: Tenant, conversation_id: str, item_id: str) -> Response:
        return _make_conversation_response(await conversations.delete_item(tenant, conversation_id, item_id))

    return router


def _make_conversation_response(conversation: Conversation) -> Response:
    return make_json_response(
        {
            "id": conversation.id,
            "object": "conversation",
            "created_at": conversation.created,
            "metadata": conversation.metadata,
        }
    )
