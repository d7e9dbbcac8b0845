"""Applies changes to the configuration file while a role runs."""

import asyncio
import logging
from collections.abc import Callable, Collection

from msgspec.structs import replace

from tokenbus.cli.options import SETTING_NAMES
from tokenbus.cli.references import find_reference_errors
from tokenbus.schemas.settings import RELOADABLE_SETTINGS, Settings

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.5


class ConfigReloader:
    def __init__(
        self,
        settings: Settings,
        read_settings: Callable[[], Settings],
        on_change: Callable[[Settings], object],
        setting_names: Collection[str] = SETTING_NAMES,
    ) -> None:
        """`read_settings` raises SystemExit for an invalid file. `on_change` receives the updated `settings`.

        Invalid references are reported only for `setting_names`, the options that this process uses.
        """
        self._setting_names = setting_names
        self._last_stable_settings = settings
        self._applied_settings = settings
        self._last_read_settings = settings
        self._last_error: str | None = None
        self._read_settings = read_settings
        self._on_change = on_change

    async def poll_forever(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            self.poll_file()

    def poll_file(self) -> None:
        """Apply the file's RELOADABLE_SETTINGS once two consecutive reads agree: a file being saved can be empty."""
        try:
            current = self._read_settings()
        except SystemExit as error:
            if str(error) != self._last_error:
                log.error("the configuration was not reloaded: %s", error)
            self._last_error = str(error)
            return
        self._last_error = None
        is_stable = current == self._last_read_settings
        self._last_read_settings = current
        if is_stable and current != self._last_stable_settings:
            self._apply_changes(current)
            self._last_stable_settings = current

    def _apply_changes(self, current: Settings) -> None:
        # An invalid option keeps its value, but the others apply: revoking a tenant's key must work although a limit
        # still names the tenant.
        errors = find_reference_errors(current, self._setting_names)
        for message in errors.values():
            log.error("the option was not reloaded: %s", message)
        changes = {}
        for name in SETTING_NAMES:
            value = getattr(current, name)
            if name in errors or value == getattr(self._applied_settings, name):
                continue
            if name in RELOADABLE_SETTINGS:
                log.info("reloaded `%s`", name)
                changes[name] = value
            elif value != getattr(self._last_stable_settings, name):
                log.warning("`%s` has changed in the configuration file, and needs a restart to take effect", name)
        if changes:
            self._applied_settings = replace(self._applied_settings, **changes)
            self._on_change(self._applied_settings)
