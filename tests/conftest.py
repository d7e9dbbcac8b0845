"""Hooks for all tests. The fixtures that start processes are in `integration/conftest.py`."""

from collections.abc import Generator

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.process import Process  # noqa: E402

LOG_TAIL_CHARACTERS = 4000


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Attach the logs of the running processes to the report of a failed test."""
    report = yield
    if report.failed:
        for process in Process.started_processes:
            report.sections.append((" ".join(process.command[1:]), process.log[-LOG_TAIL_CHARACTERS:]))
    if report.when == "teardown":
        Process.started_processes[:] = [
            process for process in Process.started_processes if process.child.poll() is None
        ]
    return report
