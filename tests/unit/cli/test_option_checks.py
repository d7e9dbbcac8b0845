"""Options that name nothing, edits that need a restart, and each command's help."""

import pytest

from tests.unit.cli.test_config_reload import run_reloader
from tokenbus.cli.main import main
from tokenbus.cli.options import SETTING_NAMES
from tokenbus.cli.references import check_variable_names, find_reference_errors
from tokenbus.schemas.settings import Settings

API_KEYS = ["alpha:alpha-key", "beta:beta-key"]


@pytest.mark.parametrize(
    ("name", "value", "expected_text"),
    [
        ("rate_limit", ["bta=1"], "--rate-limit names the tenant 'bta'"),
        ("concurrency_limit", ["default=1"], "Tenants: alpha, beta"),
        ("rate_limit", ["beta=1", "beta=2"], "two values for 'beta'"),
        ("mcp_server", ["docs=http://a/?b=c", "docs=http://d"], "two values for 'docs'"),
        ("mcp_server", ["bta:docs=http://a"], "--mcp-server names the tenant 'bta'"),
        ("family", ["qwen3", "hermes"], "two default values"),
        ("chat_template", ["model=missing.jinja"], "missing.jinja"),
        ("tokenizer", ["./missing"], "./missing"),
        ("model", "/missing/model", "/missing/model"),
    ],
)
def test_option_that_names_nothing_is_reported(name, value, expected_text):
    settings = Settings(api_key=API_KEYS, **{name: value})
    assert expected_text in find_reference_errors(settings, SETTING_NAMES)[name]
    assert find_reference_errors(settings, ["api_key"]) == {}


def test_valid_references_are_accepted(tmp_path):
    settings = Settings(rate_limit=["5", "default=9"], tokenizer=["org/name", f"model={tmp_path}"], model="org/name")
    assert find_reference_errors(settings, SETTING_NAMES) == {}


def test_only_misspelled_variable_is_rejected():
    check_variable_names(["TOKENBUS_API_KEY", "TOKENBUS_SERVICE_HOST", "TOKENBUS_NATS_PORT", "API_KEYS"])
    with pytest.raises(SystemExit, match="Did you mean TOKENBUS_API_KEY"):
        check_variable_names(["TOKENBUS_API_KEYS"])


def test_reload_keeps_limit_when_tenant_is_misspelled(caplog):
    edited_settings = Settings(api_key=API_KEYS, rate_limit=["bta=1"])
    assert run_reloader(Settings(api_key=API_KEYS, rate_limit=["beta=1"]), [edited_settings] * 4) == []
    (message,) = caplog.messages
    assert "'bta'" in message


def test_reload_revokes_key_of_tenant_that_still_has_limit():
    edited_settings = Settings(api_key=API_KEYS[:1], rate_limit=["beta=1"])
    assert run_reloader(Settings(api_key=API_KEYS, rate_limit=["beta=1"]), [edited_settings] * 2) == [edited_settings]


def test_reload_warns_once_about_option_that_needs_restart(caplog):
    run_reloader(Settings(), [Settings(retention="1h")] * 4)
    assert caplog.messages == ["`retention` has changed in the configuration file, and needs a restart to take effect"]


@pytest.mark.parametrize(
    ("command", "expected_text", "unexpected_text"),
    [
        ("batch", "model for the requests that name none", "listen"),
        ("batch", "API key to send", "embedded engine"),
        ("engine", "port of the gRPC server", "--backend"),
        ("ingress", "port of the HTTP APIs", "50051"),
    ],
)
def test_help_describes_options_for_its_command(command, expected_text, unexpected_text, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["tokenbus", command, "--help"])
    with pytest.raises(SystemExit):
        main()
    help_text = " ".join(capsys.readouterr().out.split())
    assert expected_text in help_text
    assert unexpected_text not in help_text
