from unittest.mock import Mock

import pytest

from tokenbus.ingress.rate_limits import RateLimiter
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.membership import Heartbeat
from tokenbus.schemas.settings import Settings


def count_admitted(rate_limiter, tenant, attempt_count=10):
    for admitted_count in range(attempt_count):
        try:
            rate_limiter.acquire_slot(tenant)
        except ApiError:
            return admitted_count
    return attempt_count


def test_tenant_limit_overrides_the_default_limit():
    rate_limiter = RateLimiter(Settings(concurrency_limit=["2", "big=5", "unlimited=0"]), members={})
    assert [count_admitted(rate_limiter, tenant) for tenant in ("small", "big", "unlimited")] == [2, 5, 10]
    rate_limiter.release_slot("small")
    assert count_admitted(rate_limiter, "small") == 1


def test_rate_limit_refills_over_time_and_reports_retry_after():
    clock = Mock(return_value=0)
    rate_limiter = RateLimiter(Settings(rate_limit=["3"]), members={}, clock=clock)
    assert count_admitted(rate_limiter, "a") == 3
    clock.return_value = 5
    with pytest.raises(ApiError, match="try again in 15s") as error:
        rate_limiter.acquire_slot("a")
    assert error.value.info.retry_after_s == 15
    clock.return_value = 3600
    assert count_admitted(rate_limiter, "a") == 3


@pytest.mark.parametrize("settings", [Settings(rate_limit=["5"]), Settings(concurrency_limit=["5"])])
def test_limit_counts_requests_of_another_ingress(settings):
    remote_heartbeat = Heartbeat(name="ingress-2", role="ingress", epoch=0)
    remote = RateLimiter(settings, members={}, clock=lambda: 0)
    local = RateLimiter(settings, members={"ingress-2": remote_heartbeat}, clock=lambda: 0)
    local.charge_remote_requests()
    assert count_admitted(remote, "a", attempt_count=3) == 3
    remote.fill_heartbeat(remote_heartbeat)
    local.charge_remote_requests()
    assert count_admitted(local, "a") == 2
