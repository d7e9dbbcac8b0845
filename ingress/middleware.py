"""Checks each request's origin, API key and rate limits, and routes inference requests around FastAPI."""

from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from tokenbus.apis.registry import API_ROUTES
from tokenbus.coordinator.memory_budget import MemoryBudget
from tokenbus.ingress.auth import Authenticator
from tokenbus.ingress.http_responses import make_error_response
from tokenbus.ingress.origins import is_origin_denied
from tokenbus.ingress.rate_limits import RateLimiter
from tokenbus.ingress.request_body import BodyReservation
from tokenbus.ingress.routes.websocket import WebSocketSession
from tokenbus.schemas.errors import ApiError

UNAUTHENTICATED_PATHS = frozenset({"/health/live", "/health/ready", "/docs", "/openapi.json"})


class AdmissionMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        *,
        inference_handler: ASGIApp,
        create_websocket_session: Callable[[WebSocket], WebSocketSession],
        authenticator: Authenticator,
        rate_limiter: RateLimiter,
        budget: MemoryBudget,
        allowed_origins: list[str],
    ) -> None:
        """`app` serves all routes except those in API_ROUTES and the WebSocket."""
        self._app = app
        self._create_websocket_session = create_websocket_session
        self._inference_handler = inference_handler
        self._authenticator = authenticator
        self._rate_limiter = rate_limiter
        self._budget = budget
        self._allowed_origins = allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._admit_request(scope)
        except ApiError as error:
            await make_error_response(error.info, scope)(scope, receive, send)
            return
        if scope["type"] == "websocket":
            await self._create_websocket_session(WebSocket(scope, receive, send)).serve()
        elif scope["path"] in API_ROUTES:
            try:
                await self._inference_handler(scope, receive, send)
            finally:
                self._rate_limiter.release_slot(scope["tenant"])
        else:
            with BodyReservation(self._budget) as reservation:
                scope["reservation"] = reservation
                await self._app(scope, receive, send)

    def _admit_request(self, scope: Scope) -> None:
        """Set `scope["tenant"]`, and acquire a rate limiter slot for an inference request."""
        path = scope["path"]
        if is_origin_denied(scope, self._allowed_origins):
            raise ApiError(403, "origin_not_allowed", "This browser origin may not call the API. See --allow-origin.")
        if path == "/metrics":
            self._authenticator.authenticate_metrics(scope)
        elif path not in UNAUTHENTICATED_PATHS:
            scope["tenant"] = self._authenticator.authenticate(scope)
        if scope["type"] == "websocket":
            if path != "/v1/responses":
                raise ApiError(404, "not_found", "Only /v1/responses accepts a WebSocket.")
        elif path in API_ROUTES:
            if scope["method"] != "POST":
                raise ApiError(405, "method_not_allowed", "This route accepts only POST requests.")
            self._rate_limiter.acquire_slot(scope["tenant"])
