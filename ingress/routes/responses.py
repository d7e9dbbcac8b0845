"""The Responses API routes for stored and background responses."""

from fastapi import APIRouter, Response

from tokenbus.ingress.http_responses import Tenant, make_event_stream_response, make_json_response
from tokenbus.ingress.item_pages import ItemPaginator
from tokenbus.ingress.pagination import LIST_ROUTE_DEPENDENCIES, Limit, Order
from tokenbus.schemas.errors import make_bad_request_error, make_not_found_error
from tokenbus.schemas.stored.responses import StoredResponse
from tokenbus.service.background import BackgroundService
from tokenbus.storage.history import HistoryLoader
from tokenbus.storage.responses import ResponseStore
from tokenbus.storage.turn_sources import InputTurns


def create_response_router(store: ResponseStore, history: HistoryLoader, background: BackgroundService) -> APIRouter:
    router = APIRouter(prefix="/v1/responses")

    async def get_stored_response(tenant: str, response_id: str) -> StoredResponse:
        if entry := await store.find(tenant, response_id):
            return entry.record
        raise make_not_found_error("response_not_found", response_id)

    @router.get("/{response_id}")
    async def retrieve_response(
        tenant: Tenant, response_id: str, stream: bool = False, starting_after: int = -1
    ) -> Response:
        response = await get_stored_response(tenant, response_id)
        if not stream:
            echoed_fields = await store.load_echo(tenant, response)
            return Response(response.render_body(echoed_fields), media_type="application/json")
        if response.status is None:  # Only a background response has a job status.
            raise make_bad_request_error(
                "Only a response that was created with `background: true` can be streamed again.", "stream"
            )
        if not await background.has_events(tenant, response.id):
            raise make_bad_request_error("The response's events have expired. Get it without `stream`.", "stream")
        return make_event_stream_response(background.stream_events(tenant, response, starting_after))

    @router.post("/{response_id}/cancel")
    async def cancel_response(tenant: Tenant, response_id: str) -> Response:
        await background.cancel(tenant, response_id)
        return await retrieve_response(tenant, response_id)

    @router.get("/{response_id}/input_items", dependencies=LIST_ROUTE_DEPENDENCIES)
    async def list_input_items(
        tenant: Tenant, response_id: str, limit: Limit = 20, after: str | None = None, order: Order = "desc"
    ) -> Response:
        response = await get_stored_response(tenant, response_id)
        turns = InputTurns(history, tenant, response, is_descending=order == "desc")
        return make_json_response(await ItemPaginator(turns).load_page(limit=limit, after=after))

    @router.delete("/{response_id}")
    async def delete_response(tenant: Tenant, response_id: str) -> Response:
        if not await store.delete(tenant, response_id):
            raise make_not_found_error("response_not_found", response_id)
        return make_json_response({"id": response_id, "object": "response", "deleted": True})

    return router
