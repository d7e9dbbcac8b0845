"""Checks the Origin header, so that a web page cannot call a server on its visitor's machine (CSRF)."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope


def is_origin_denied(scope: Scope, allowed_origins: list[str]) -> bool:
    if all(name != b"origin" for name, _ in scope["headers"]):
        return False
    headers = Headers(scope=scope)
    origin = headers["origin"]
    return not (origin in allowed_origins or "*" in allowed_origins or _is_same_origin(origin, headers.get("host", "")))


def _is_same_origin(origin: str, host: str) -> bool:
    """Allow this server's /docs page, but only at localhost or an IP address: other names permit DNS rebinding."""
    try:
        url = urlsplit(origin)
        return url.netloc == host and (url.hostname == "localhost" or bool(ipaddress.ip_address(url.hostname or "")))
    except ValueError:
        return False
