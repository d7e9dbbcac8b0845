"""Retries of a batch line. An isolated attempt runs without other lines, to find the one that crashes a worker."""

import pytest

from tokenbus.schemas.errors import INTERNAL_ERROR, WORKER_LOST, ErrorInfo
from tokenbus.workers.jobs.retry_policy import WORKER_CRASHED, LineRetryState, should_isolate_shard

ENGINE_ERROR = ErrorInfo(502, "engine_error", "")


@pytest.mark.parametrize("error_info", [ErrorInfo(400, "invalid_request", ""), INTERNAL_ERROR])
def test_permanent_error_becomes_result_without_retry(error_info):
    state = LineRetryState()
    assert not state.record_error(error_info)
    assert state.error_info == error_info


@pytest.mark.parametrize(("status", "code"), [(429, "overloaded"), (503, "service_unavailable"), (507, "storage_full")])
def test_outage_is_retried_without_counting_as_failure(status, code):
    state = LineRetryState(failure_count=2)
    assert state.record_error(ErrorInfo(status, code, ""))
    assert state.failure_count == 2


@pytest.mark.parametrize(("error_info", "expected"), [(WORKER_LOST, WORKER_CRASHED), (ENGINE_ERROR, ENGINE_ERROR)])
def test_failing_line_gets_three_concurrent_and_three_isolated_attempts(error_info, expected):
    state = LineRetryState()
    for expected_isolation in [False] * 3 + [True] * 3:
        assert not state.is_exhausted
        assert state.is_isolated is expected_isolation
        assert state.record_error(error_info)
    assert state.is_exhausted
    assert state.error_info == expected


def test_line_exhausted_on_earlier_workers_reports_worker_crash():
    state = LineRetryState(failure_count=6)
    assert state.is_exhausted
    assert state.error_info == WORKER_CRASHED


def test_shard_is_isolated_after_three_starts_without_progress_or_an_isolated_attempt():
    assert not should_isolate_shard(starts_without_progress=2, has_isolated_attempts=False)
    assert should_isolate_shard(starts_without_progress=3, has_isolated_attempts=False)
    assert should_isolate_shard(starts_without_progress=0, has_isolated_attempts=True)
