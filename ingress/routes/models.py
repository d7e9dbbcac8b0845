"""The Models API, in the OpenAI and Anthropic formats."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from tokenbus.coordinator.router import WorkerRouter
from tokenbus.ingress.http_responses import is_anthropic_request, make_json_response
from tokenbus.ingress.pagination import LIST_ROUTE_DEPENDENCIES, paginate_in_either_direction
from tokenbus.schemas.membership import ModelInfo

_CODEX_INSTRUCTIONS = (
    "You are a coding agent that works in the user's terminal. Read files and run commands with your tools before you"
    " answer, and edit files with apply_patch. Make the smallest change that does the job, check that it works, and"
    " then say briefly what you did."
)
# Fractions of the model's context length.
_CODEX_COMPACTION_FRACTION = 3 / 4
_CODEX_TOOL_OUTPUT_FRACTION = 1 / 8
_CODEX_MAX_TOOL_OUTPUT_TOKENS = 10_000


def create_model_router(worker_router: WorkerRouter) -> APIRouter:
    router = APIRouter(prefix="/v1/models")

    def encode_model(request: Request, name: str, served_name: str) -> dict[str, object]:
        """`name` is the name that clients use: `served_name` or an alias of it."""
        model = worker_router.get_model(served_name)
        created = worker_router.first_seen_times[served_name]
        context_length = model.context_length
        if not is_anthropic_request(request.scope):
            return {
                "id": name,
                "object": "model",
                "created": created,
                "owned_by": "tokenbus",
                "max_model_len": context_length,
                "task": "embed" if model.is_embedding else "generate",
            }
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(created, UTC),
            "lifecycle": "active",
            "max_input_tokens": context_length,
            "max_tokens": context_length,
        }

    @router.get("", dependencies=LIST_ROUTE_DEPENDENCIES)
    async def list_models(
        request: Request,
        client_version: str | None = None,
        limit: Annotated[int | None, Query(ge=1, le=1000)] = None,
        after_id: str | None = None,
        before_id: str | None = None,
        lifecycle: Annotated[
            list[Literal["active", "deprecated", "retired"]] | None, Query(alias="lifecycle[]")
        ] = None,
    ) -> Response:
        served_names = worker_router.get_ready_names() if lifecycle is None or "active" in lifecycle else {}
        models = [encode_model(request, name, served_name) for name, served_name in served_names.items()]
        body = paginate_in_either_direction(models, limit=limit or len(models), after_id=after_id, before_id=before_id)
        if client_version is not None:  # Only Codex sends this.
            body["models"] = [
                _build_codex_catalog_entry(name, worker_router.get_model(served_name))
                for name, served_name in served_names.items()
            ]
        return make_json_response(body)

    @router.get("/{name:path}")
    async def retrieve_model(request: Request, name: str) -> Response:
        return make_json_response(encode_model(request, name, worker_router.resolve_model_name(name)))

    return router


def _build_codex_catalog_entry(name: str, model: ModelInfo) -> dict[str, object]:
    """Return the entry that tells Codex when to compact its context and that it may offer apply_patch."""
    tool_output_limit = min(_CODEX_MAX_TOOL_OUTPUT_TOKENS, int(model.context_length * _CODEX_TOOL_OUTPUT_FRACTION))
    return {
        "slug": name,
        "display_name": name,
        "description": "Served by tokenbus",
        "base_instructions": _CODEX_INSTRUCTIONS,
        "context_window": model.context_length,
        # Codex's default of 90% leaves too few tokens for one tool result, and it recovers poorly from an overflow.
        "auto_compact_token_limit": int(model.context_length * _CODEX_COMPACTION_FRACTION),
        "input_modalities": ["text", "image"] if model.supports_vision else ["text"],
        "supported_reasoning_levels": [
            {"effort": effort, "description": effort} for effort in ("low", "medium", "high")
        ],
        "shell_type": "shell_command",
        "apply_patch_tool_type": "freeform",
        "truncation_policy": {"mode": "tokens", "limit": tool_output_limit},
        "experimental_supported_tools": [],
        "support_verbosity": False,
        "supported_in_api": True,
        "visibility": "list",
        "priority": 0,
    }
