"""Reloading of the configuration file."""

from tokenbus.cli.config_reload import ConfigReloader
from tokenbus.schemas.settings import Settings


def run_reloader(initial_settings, read_results):
    """Poll once per element of `read_results`, each a Settings or an exception, and return the applied settings."""
    remaining_results = list(read_results)
    applied_settings = []

    def read_settings():
        read_result = remaining_results.pop(0)
        if isinstance(read_result, SystemExit):
            raise read_result
        return read_result

    reloader = ConfigReloader(initial_settings, read_settings, applied_settings.append)
    for _ in read_results:
        reloader.poll_file()
    return applied_settings


def test_reloader_keeps_api_keys_when_file_is_briefly_empty():
    read_results = [Settings(api_key=keys) for keys in (["first-key"], [], ["second-key"], ["second-key"])]
    assert run_reloader(read_results[0], read_results) == [Settings(api_key=["second-key"])]


def test_reloader_applies_only_reloadable_settings():
    changed_settings = Settings(rate_limit=["5"], port=9000)
    assert run_reloader(Settings(), [changed_settings] * 3) == [Settings(rate_limit=["5"])]


def test_reloader_logs_once_and_keeps_settings_when_file_is_invalid(caplog):
    assert run_reloader(Settings(api_key=["first-key"]), [SystemExit("bad TOML")] * 3) == []
    assert caplog.messages == ["the configuration was not reloaded: bad TOML"]
