"""OpenAI's Batches and Anthropic's Message Batches, which differ only in their JSON formats."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from typing import IO, Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from tokenbus.apis.batches.input_file import validate_input_file
from tokenbus.apis.batches.line_decoder import RequestLine
from tokenbus.apis.batches.objects import BatchBody, MessageBatchBody, encode_anthropic_batch, encode_openai_batch
from tokenbus.apis.decoding import BodyDecoder
from tokenbus.coordinator.batch_status import get_waiting_reason
from tokenbus.coordinator.memory_budget import MemoryBudget
from tokenbus.coordinator.router import WorkerRouter
from tokenbus.ingress.http_responses import Tenant, make_json_response
from tokenbus.ingress.pagination import LIST_ROUTE_DEPENDENCIES, paginate_ids, select_cursor
from tokenbus.ingress.request_body import BodyReservation, read_json_body
from tokenbus.ingress.routes.files import make_download_response
from tokenbus.schemas.errors import ApiError, make_bad_request_error, make_not_found_error
from tokenbus.schemas.ids import generate_ordered_id
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.settings import Settings, parse_duration
from tokenbus.schemas.stored.batches import MAX_RETENTION_S, Batch, BatchCounts
from tokenbus.storage.batches import BatchStore, set_batch_status

_BATCH_DECODER = BodyDecoder(BatchBody)
_MESSAGE_BATCH_DECODER = BodyDecoder(MessageBatchBody, decoded_depth=3)  # Each `params` is limited as a batch line.


class _BatchRoutes:
    """The handlers that the OpenAI and Anthropic batch APIs share."""

    def __init__(
        self,
        store: BatchStore,
        worker_router: WorkerRouter,
        *,
        path: str,
        id_prefix: str,
        encode_batch: Callable[[Batch, BatchCounts], JsonObject],
    ) -> None:
        self.router = APIRouter(prefix=path)
        self._store = store
        self._worker_router = worker_router
        self._id_prefix = id_prefix
        self._encode_batch = encode_batch
        self.router.get("", dependencies=LIST_ROUTE_DEPENDENCIES)(self.list_batches)
        self.router.get("/{batch_id}")(self.retrieve_batch)
        self.router.post("/{batch_id}/cancel")(self.cancel_batch)

    async def store_new_batch(
        self, tenant: str, *, endpoint: str, file_id: str, completion_window: str, **batch_fields: object
    ) -> Response:
        """`batch_fields` sets further fields of the Batch."""
        now = int(time.time())
        batch = Batch(
            id=generate_ordered_id(self._id_prefix),
            endpoint=endpoint,
            input_file_id=file_id,
            completion_window=completion_window,
            created=now,
            expires=now + parse_duration(completion_window),
            known_models=list(self._worker_router.first_seen_times),
        )
        batch = msgspec.structs.replace(batch, **batch_fields)
        await self._store.create(tenant, batch)
        return make_json_response(self._encode_batch(batch, BatchCounts()))

    async def get_batch(self, tenant: str, batch_id: str) -> Batch:
        if batch_id.startswith(self._id_prefix) and (batch := await self._store.find(tenant, batch_id)):
            return batch
        raise make_not_found_error("batch_not_found", batch_id)

    async def list_batches(
        self,
        tenant: Tenant,
        limit: Annotated[int, Query(ge=1, le=1000)] = 20,
        after: str | None = None,
        after_id: str | None = None,
        before_id: str | None = None,
    ) -> Response:
        async def load_entry(batch_id: str) -> JsonObject | None:
            batch = await self._store.find(tenant, batch_id)
            return await self._encode_with_counts(tenant, batch) if batch else None

        cursor = select_cursor(after=after, after_id=after_id, before_id=before_id)
        ids = [batch_id for batch_id in await self._store.list_ids(tenant) if batch_id.startswith(self._id_prefix)]
        page = await paginate_ids(
            ids, load_entry, limit=limit, cursor=cursor, is_backward=before_id is not None, order="desc"
        )
        return make_json_response(page)

    async def retrieve_batch(self, tenant: Tenant, batch_id: str) -> Response:
        batch = await self.get_batch(tenant, batch_id)
        return make_json_response(await self._encode_with_counts(tenant, batch))

    async def cancel_batch(self, tenant: Tenant, batch_id: str) -> Response:
        def mark_cancelling(batch: Batch) -> None:
            if batch.status in ("validating", "in_progress"):
                set_batch_status(batch, "cancelling")
            elif batch.status not in ("cancelling", "cancelled"):
                raise ApiError(409, "batch_not_cancellable", f"The batch is {batch.status}, and cannot be cancelled.")

        batch = await self.get_batch(tenant, batch_id)
        batch = await self._store.update_batch(tenant, batch.id, mark_cancelling) or batch
        return make_json_response(await self._encode_with_counts(tenant, batch))

    async def _encode_with_counts(self, tenant: str, batch: Batch) -> JsonObject:
        running_counts = await self._store.load_counts(tenant, batch)
        if batch.counts is None:  # The batch may have ended since it was read, which deletes its partition states.
            batch = await self._store.find(tenant, batch.id) or batch
        body = self._encode_batch(batch, batch.counts or running_counts)
        if waiting_reason := get_waiting_reason(batch, self._worker_router.list_members()):
            body["waiting_reason"] = waiting_reason
        return body


def create_openai_batch_router(store: BatchStore, worker_router: WorkerRouter) -> APIRouter:
    routes = _BatchRoutes(
        store, worker_router, path="/v1/batches", id_prefix="batch_", encode_batch=encode_openai_batch
    )

    @routes.router.post("")
    async def create_batch(request: Request, tenant: Tenant) -> Response:
        body = await read_json_body(request, _BATCH_DECODER.decode)
        retention_s = body.output_expires_after.seconds if body.output_expires_after else MAX_RETENTION_S
        return await routes.store_new_batch(
            tenant,
            endpoint=body.endpoint,
            file_id=body.input_file_id,
            completion_window=body.completion_window,
            metadata=body.metadata,
            output_retention_s=retention_s,
        )

    return routes.router


def create_anthropic_batch_router(
    store: BatchStore, worker_router: WorkerRouter, budget: MemoryBudget, *, settings: Settings
) -> APIRouter:
    routes = _BatchRoutes(
        store, worker_router, path="/v1/messages/batches", id_prefix="msgbatch_", encode_batch=encode_anthropic_batch
    )

    @routes.router.post("")
    async def create_message_batch(request: Request, tenant: Tenant) -> Response:
        with BodyReservation(budget) as reservation, tempfile.TemporaryFile() as input_file:
            raw_body = await reservation.read(request.scope, request.receive, settings.max_file_bytes)
            line_count = await asyncio.to_thread(_write_input_file, raw_body, input_file, settings.max_batch_lines)
            file = await store.files.upload(
                tenant,
                input_file,
                name="requests.jsonl",
                purpose="batch",
                media_type="application/jsonl",
                retention_s=None,
            )
        return await routes.store_new_batch(
            tenant, endpoint="/v1/messages", file_id=file.id, completion_window="24h", line_count=line_count
        )

    @routes.router.get("/{batch_id}/results")
    async def retrieve_batch_results(tenant: Tenant, batch_id: str) -> Response:
        batch = await routes.get_batch(tenant, batch_id)
        if batch.errors:
            raise make_bad_request_error(batch.errors[0].message, code=batch.errors[0].code)
        if not batch.has_ended or batch.output_file is None:
            raise make_bad_request_error("The batch has not ended yet.")
        return make_download_response(store.files, tenant, batch.output_file)

    @routes.router.delete("/{batch_id}")
    async def delete_message_batch(tenant: Tenant, batch_id: str) -> Response:
        batch = await routes.get_batch(tenant, batch_id)
        if not batch.has_ended:
            raise make_bad_request_error("The batch has not ended yet. Cancel it first.")
        await store.delete(tenant, batch.id)
        if batch.output_file:
            await store.files.delete(tenant, batch.output_file.id)
        return make_json_response({"id": batch.id, "message_batch_id": batch.id, "type": "message_batch_deleted"})

    return routes.router


def _write_input_file(raw_body: bytes, file: IO[bytes], max_lines: int) -> int:
    """Write the requests in `raw_body` to `file` as JSON Lines, and return their count.

    Message Batches have no `failed` status, so validation errors are raised here instead of in a job.
    """
    requests = _MESSAGE_BATCH_DECODER.decode(raw_body).requests
    for request in requests:
        line = msgspec.json.encode(RequestLine(request.custom_id, request.params))
        file.write(line.translate(None, b"\r\n") + b"\n")  # `params` is raw JSON, which may contain line breaks.
    if errors := validate_input_file(file, "/v1/messages", max_lines).errors:
        error = errors[0]
        raise make_bad_request_error(f"Request {error.line}: {error.message}", "requests", error.code)
    return len(requests)
