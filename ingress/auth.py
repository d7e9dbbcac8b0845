"""Maps a request's API key to its tenant."""

from collections.abc import Iterator
from hashlib import sha256

from starlette.types import Scope

from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.request import DEFAULT_TENANT
from tokenbus.schemas.settings import Settings, split_api_key

_BEARER_PREFIX = b"bearer "


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        self._requires_key = False
        self._metrics_require_key = False
        self.apply_settings(settings)

    def apply_settings(self, settings: Settings) -> None:
        # Keyed by digest, so that the lookup time does not reveal how much of a key is correct.
        self._tenants_by_digest = {
            sha256(key.encode()).digest(): tenant or DEFAULT_TENANT
            for tenant, key in map(split_api_key, settings.api_key)
        }
        self._metrics_digests = {sha256(key.encode()).digest() for key in settings.metrics_key}
        # Never reset: removing the last key must not disable authentication.
        self._requires_key |= bool(self._tenants_by_digest)
        self._metrics_require_key |= self._requires_key or bool(self._metrics_digests)

    def authenticate(self, scope: Scope) -> str:
        """Return the tenant of the request `scope`, or raise a 401."""
        if not self._requires_key:
            return DEFAULT_TENANT
        for digest in _hash_request_keys(scope):
            if tenant := self._tenants_by_digest.get(digest):
                return tenant
        raise _make_key_error()

    def authenticate_metrics(self, scope: Scope) -> None:
        """Raise a 401 unless the request `scope` has a metrics key or a tenant's key, or no key is configured."""
        accepted_digests = self._metrics_digests | self._tenants_by_digest.keys()
        if self._metrics_require_key and accepted_digests.isdisjoint(_hash_request_keys(scope)):
            raise _make_key_error()


def _hash_request_keys(scope: Scope) -> Iterator[bytes]:
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            yield sha256(value.strip()).digest()
        elif name == b"authorization" and value.lower().startswith(_BEARER_PREFIX):
            yield sha256(value[len(_BEARER_PREFIX) :].strip()).digest()


def _make_key_error() -> ApiError:
    return ApiError(401, "invalid_api_key", "Give a valid API key, as a Bearer token or in `x-api-key`.")
