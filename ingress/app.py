"""Assembles the ASGI application."""

from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from tokenbus.bus.node import Node
from tokenbus.ingress.auth import Authenticator
from tokenbus.ingress.http_responses import make_error_response
from tokenbus.ingress.middleware import AdmissionMiddleware
from tokenbus.ingress.openapi import add_inference_routes
from tokenbus.ingress.rate_limits import RateLimiter
from tokenbus.ingress.request_ids import RequestIdMiddleware
from tokenbus.ingress.routes.batches import create_anthropic_batch_router, create_openai_batch_router
from tokenbus.ingress.routes.conversations import create_conversation_router
from tokenbus.ingress.routes.files import create_file_router
from tokenbus.ingress.routes.inference import InferenceHandler
from tokenbus.ingress.routes.models import create_model_router
from tokenbus.ingress.routes.monitoring import create_monitoring_router
from tokenbus.ingress.routes.responses import create_response_router
from tokenbus.ingress.routes.websocket import WebSocketSession
from tokenbus.ingress.stored_reads import StoredReadMiddleware
from tokenbus.schemas.error_codes import ErrorCode
from tokenbus.schemas.errors import INTERNAL_ERROR, ApiError, ErrorInfo, make_bad_request_error, quote_text
from tokenbus.schemas.settings import Settings
from tokenbus.service.components import Components


def create_app(node: Node, components: Components, settings: Settings) -> ASGIApp:
    authenticator = Authenticator(settings)
    rate_limiter = RateLimiter(settings, node.membership.members)
    node.settings_changed.connect(authenticator.apply_settings)
    node.settings_changed.connect(rate_limiter.apply_settings)
    node.membership.heartbeat_sending.connect(rate_limiter.fill_heartbeat)
    node.membership.heartbeat_received.connect(rate_limiter.charge_remote_requests)
    budget = components.coordinator.budget
    app: ASGIApp = AdmissionMiddleware(
        StoredReadMiddleware(_create_fastapi_app(node, components, settings), budget),
        inference_handler=InferenceHandler(components.requests, components.background, budget),
        create_websocket_session=partial(
            WebSocketSession,
            service=components.requests,
            budget=budget,
            authenticator=authenticator,
            rate_limiter=rate_limiter,
        ),
        authenticator=authenticator,
        rate_limiter=rate_limiter,
        budget=budget,
        allowed_origins=settings.origins,
    )
    if settings.origins:
        app = CORSMiddleware(
            app, allow_origins=settings.origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    return RequestIdMiddleware(app)


def _create_fastapi_app(node: Node, components: Components, settings: Settings) -> FastAPI:
    app = FastAPI(title="tokenbus", version=version("tokenbus"), redoc_url=None)
    stores = components.stores
    worker_router = components.coordinator.router
    budget = components.coordinator.budget
    for api_router in (
        create_response_router(stores.responses, stores.history, components.background),
        create_conversation_router(
            conversations=stores.conversations, history=stores.history, responses=stores.responses
        ),
        create_file_router(stores.files, settings.max_file_bytes),
        create_openai_batch_router(stores.batches, worker_router),
        create_anthropic_batch_router(stores.batches, worker_router, budget, settings=settings),
        create_model_router(worker_router),
        create_monitoring_router(node, worker_router),
    ):
        app.include_router(api_router)
    for exception_type in (ApiError, ClientDisconnect, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(exception_type, _handle_exception)
    generate_document = app.openapi
    app.openapi = cache(lambda: add_inference_routes(generate_document()))  # type: ignore[method-assign]
    return app


async def _handle_exception(request: Request, error: Exception) -> Response:
    error_info = INTERNAL_ERROR
    if isinstance(error, ApiError):
        error_info = error.info
    elif isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        param = first_error["loc"][1]
        error_info = make_bad_request_error(f"Invalid `{param}`: {first_error['msg']}", param, "invalid_value").info
    elif isinstance(error, HTTPException):  # Raised only by the router.
        code: ErrorCode = "method_not_allowed" if error.status_code == 405 else "not_found"
        message = f"{error.detail}: {request.method} {quote_text(request.scope['path'])}"
        error_info = ErrorInfo(error.status_code, code, message)
    return make_error_response(error_info, request.scope)
