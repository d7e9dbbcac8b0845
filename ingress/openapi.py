"""Adds the inference routes and the msgspec request body schemas to the OpenAPI document."""

from typing import Any

import msgspec

from tokenbus.apis.batches.objects import BatchBody, MessageBatchBody
from tokenbus.apis.registry import API_ROUTES
from tokenbus.ingress.routes.conversations import ConversationCreateBody, ConversationUpdateBody, ItemCreateBody

_INFERENCE_RESPONSES = {
    "200": {
        "description": "The response body, or server-sent events if `stream` is true.",
        "content": {"application/json": {}, "text/event-stream": {}},
    },
    "default": {"description": "An error. The X-Tokenbus-Error-Code header repeats its code."},
}

# These FastAPI routes decode their bodies with msgspec, so FastAPI does not know the types.
_FASTAPI_BODY_TYPES = {
    "/v1/conversations": ConversationCreateBody,
    "/v1/conversations/{conversation_id}": ConversationUpdateBody,
    "/v1/conversations/{conversation_id}/items": ItemCreateBody,
    "/v1/batches": BatchBody,
    "/v1/messages/batches": MessageBatchBody,
}


def add_inference_routes(document: dict[str, Any]) -> dict[str, Any]:
    paths: dict[str, Any] = {
        path: {"post": {"summary": route.summary, "responses": _INFERENCE_RESPONSES}}
        for path, route in API_ROUTES.items()
    }
    paths |= document["paths"]
    body_types: dict[str, type] = {path: route.body_type for path, route in API_ROUTES.items()} | _FASTAPI_BODY_TYPES
    references, components = msgspec.json.schema_components(
        body_types.values(), ref_template="#/components/schemas/{name}"
    )
    for path, reference in zip(body_types, references, strict=True):
        paths[path]["post"]["requestBody"] = {"required": True, "content": {"application/json": {"schema": reference}}}
    schemas = document.get("components", {}).get("schemas", {}) | components
    return document | {"paths": paths, "components": {"schemas": schemas}}
