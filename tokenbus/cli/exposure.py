"""Prevents an ingress without API keys from listening beyond loopback by accident."""

import contextlib
import ipaddress

from tokenbus.schemas.settings import Settings


def check_exposure(settings: Settings) -> None:
    if not (settings.api_key or settings.allow_no_keys or _is_loopback(settings.host)):
        raise SystemExit(
            f"tokenbus: anyone who can reach {settings.host or 'this machine'} could use the API. Give an --api-key,"
            " or pass --allow-no-keys."
        )


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
