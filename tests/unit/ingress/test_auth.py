import pytest

from tokenbus.ingress.auth import Authenticator
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.settings import Settings


@pytest.mark.parametrize(
    ("header", "expected_tenant"),
    [
        ((b"authorization", b"Bearer team-secret"), "team"),
        ((b"authorization", b"bearer  team-secret "), "team"),
        ((b"x-api-key", b"plain-secret"), "default"),
    ],
)
def test_key_in_either_header_selects_its_tenant(header, expected_tenant):
    authenticator = Authenticator(Settings(api_key=["team:team-secret", "plain-secret"]))
    assert authenticator.authenticate({"headers": [header]}) == expected_tenant


def test_removing_the_last_key_rejects_all_requests():
    authenticator = Authenticator(Settings(api_key=["plain-secret"]))
    authenticator.apply_settings(Settings())
    for headers in ([], [(b"x-api-key", b"plain-secret")]):
        with pytest.raises(ApiError, match="valid API key"):
            authenticator.authenticate({"headers": headers})


def test_metrics_key_gives_access_only_to_metrics():
    authenticator = Authenticator(Settings(api_key=["plain-secret"], metrics_key=["metrics-secret"]))
    scope = {"headers": [(b"authorization", b"Bearer metrics-secret")]}
    authenticator.authenticate_metrics(scope)
    with pytest.raises(ApiError, match="valid API key"):
        authenticator.authenticate(scope)


@pytest.mark.parametrize("settings", [Settings(api_key=["plain-secret"]), Settings(metrics_key=["metrics-secret"])])
def test_metrics_require_a_key_once_any_has_been_configured(settings):
    authenticator = Authenticator(Settings())
    authenticator.authenticate_metrics({"headers": []})
    for new_settings in (settings, Settings()):
        authenticator.apply_settings(new_settings)
        with pytest.raises(ApiError, match="valid API key"):
            authenticator.authenticate_metrics({"headers": []})
