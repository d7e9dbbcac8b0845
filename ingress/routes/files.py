"""The Files API, in the OpenAI and Anthropic formats."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import StreamingResponse

from tokenbus.apis.batches.objects import encode_anthropic_file, encode_openai_file
from tokenbus.ingress.http_responses import Tenant, is_anthropic_request, make_json_response
from tokenbus.ingress.pagination import (
    LIST_ROUTE_DEPENDENCIES,
    Order,
    paginate_ids,
    reject_combined_parameters,
    select_cursor,
)
from tokenbus.ingress.request_body import make_too_large_error, read_body_chunks
from tokenbus.schemas.errors import ApiError, make_bad_request_error, make_not_found_error, quote_text
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.stored.batches import MAX_RETENTION_S, StoredFile
from tokenbus.storage.files import FileStore

_PURPOSES = ("batch", "user_data", "vision", "assistants")
_MAX_FORM_OVERHEAD_BYTES = 16 * 1024  # For multipart headers and the other fields.
_MAX_FORM_FIELDS = 16
_DEFAULT_PAGE_SIZE = 1000
_MAX_REQUESTED_IDS = 100
_PAGE_TOKEN_PREFIX = "page_"
_MAX_FILENAME_LENGTH = 512
_MAX_MEDIA_TYPE_LENGTH = 128
_MAX_RETENTION_S_BY_FIELD = {"expires_after[seconds]": MAX_RETENTION_S, "expires_in_seconds": 90 * 86400}
_FORM_FIELDS = {
    "file": {"type": "string", "format": "binary"},
    "purpose": {"enum": _PURPOSES},
    "expires_after[seconds]": {"type": "integer", "minimum": 1, "maximum": MAX_RETENTION_S},
}
_OPENAPI_FORM = {
    "requestBody": {"content": {"multipart/form-data": {"schema": {"type": "object", "properties": _FORM_FIELDS}}}}
}


def create_file_router(files: FileStore, max_bytes: int) -> APIRouter:
    router = APIRouter(prefix="/v1/files")

    async def get_file(tenant: str, file_id: str) -> StoredFile:
        if file := await files.find(tenant, file_id):
            return file
        raise make_not_found_error("file_not_found", file_id)

    @router.post("", openapi_extra=_OPENAPI_FORM)
    async def create_file(request: Request, tenant: Tenant) -> Response:
        form = await _parse_form(request, max_bytes)
        try:
            upload = form.get("file")
            purpose = str(form.get("purpose", "user_data"))
            if not isinstance(upload, UploadFile):
                raise make_bad_request_error(
                    "`file` is required, as a file in a multipart form.", "file", "missing_required_parameter"
                )
            if purpose not in _PURPOSES:
                raise make_bad_request_error(
                    f"The purpose {quote_text(purpose)} is not one of {', '.join(_PURPOSES)}.", "purpose"
                )
            if (upload.size or 0) > max_bytes:
                raise make_too_large_error(max_bytes)
            file = await files.upload(
                tenant,
                upload.file,
                name=(upload.filename or "file")[:_MAX_FILENAME_LENGTH],
                purpose=purpose,
                media_type=(upload.content_type or "application/octet-stream")[:_MAX_MEDIA_TYPE_LENGTH],
                retention_s=_parse_retention(form),
            )
        finally:
            await form.close()
        try:
            await files.publish(tenant, file)
        except ApiError:
            await files.delete(tenant, file.id)  # The client has no id with which to free the space.
            raise
        return make_json_response(_encode_file(request, file))

    @router.get("", dependencies=LIST_ROUTE_DEPENDENCIES)
    async def list_files(
        request: Request,
        tenant: Tenant,
        limit: Annotated[int | None, Query(ge=1, le=10_000)] = None,
        order: Order = "desc",
        purpose: str | None = None,
        ids: Annotated[list[str] | None, Query(alias="ids[]")] = None,
        page: str | None = None,
        after: str | None = None,
        after_id: str | None = None,
        before_id: str | None = None,
    ) -> Response:
        async def load_entry(file_id: str) -> JsonObject | None:
            file = await files.find(tenant, file_id)
            return _encode_file(request, file) if file and purpose in (None, file.purpose) else None

        page_cursor = None if page is None else page.removeprefix(_PAGE_TOKEN_PREFIX)
        cursor = select_cursor(after=after, after_id=after_id, before_id=before_id, page=page_cursor)
        reject_combined_parameters(ids=ids, page=page)
        reject_combined_parameters(ids=ids, limit=limit)
        if ids and len(set(ids)) > _MAX_REQUESTED_IDS:
            raise make_bad_request_error(
                f"`ids` may have {_MAX_REQUESTED_IDS} entries at most.", "ids", "invalid_value"
            )
        is_backward = before_id is not None
        body = await paginate_ids(
            await files.list_ids(tenant) if ids is None else list(set(ids)),
            load_entry,
            limit=limit or _DEFAULT_PAGE_SIZE,
            cursor=cursor,
            is_backward=is_backward,
            order=order,
        )
        if is_anthropic_request(request.scope):
            has_next_page = body["has_more"] and not is_backward
            body["next_page"] = f"{_PAGE_TOKEN_PREFIX}{body['last_id']}" if has_next_page else None
        return make_json_response(body)

    @router.get("/{file_id}")
    async def retrieve_file(request: Request, tenant: Tenant, file_id: str) -> Response:
        return make_json_response(_encode_file(request, await get_file(tenant, file_id)))

    @router.get("/{file_id}/content")
    async def retrieve_file_content(tenant: Tenant, file_id: str) -> Response:
        return make_download_response(files, tenant, await get_file(tenant, file_id))

    @router.delete("/{file_id}")
    async def delete_file(request: Request, tenant: Tenant, file_id: str) -> Response:
        file = await get_file(tenant, file_id)
        await files.delete(tenant, file.id)
        if is_anthropic_request(request.scope):
            return make_json_response({"id": file_id, "type": "file_deleted"})
        return make_json_response({"id": file_id, "object": "file", "deleted": True})

    return router


def make_download_response(files: FileStore, tenant: str, file: StoredFile) -> Response:
    # Ignore the uploaded media type: a browser could render the file as a page of this origin (XSS).
    headers = {"content-length": str(file.size), "x-content-type-options": "nosniff"}
    return StreamingResponse(files.read_chunks(tenant, file.id), headers=headers, media_type="application/octet-stream")


async def _parse_form(request: Request, max_bytes: int) -> FormData:
    """Parse the multipart body. A large file is spooled to disk as it arrives."""
    body = read_body_chunks(request.scope, request.receive, max_bytes + _MAX_FORM_OVERHEAD_BYTES)
    try:
        return await MultiPartParser(request.headers, body, max_files=1, max_fields=_MAX_FORM_FIELDS).parse()
    except (MultiPartException, FormParserError, KeyError) as error:
        raise make_bad_request_error(f"The body is not a multipart form with one file: {error}") from None


def _parse_retention(form: FormData) -> int | None:
    """Return the retention in seconds that OpenAI's or Anthropic's form field requests, if any."""
    for field_name, max_retention_s in _MAX_RETENTION_S_BY_FIELD.items():
        if value := form.get(field_name):
            try:
                return int(msgspec.convert(value, Annotated[int, msgspec.Meta(ge=1, le=max_retention_s)], strict=False))
            except msgspec.ValidationError:
                message = f"`{field_name}` must be from 1 to {max_retention_s}."
                raise make_bad_request_error(message, field_name.partition("[")[0]) from None
    return None


def _encode_file(request: Request, file: StoredFile) -> JsonObject:
    return encode_anthropic_file(file) if is_anthropic_request(request.scope) else encode_openai_file(file)
