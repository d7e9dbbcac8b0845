"""The retention periods, and the selection of expired responses."""

import pytest

from tokenbus.storage.retention import DEFAULT_RETENTION_S, RetentionPolicy, select_unreachable_responses


@pytest.mark.parametrize("retention_s", [4, 3600, DEFAULT_RETENTION_S, 100 * DEFAULT_RETENTION_S])
def test_sweep_follows_expiry_within_an_hour_and_precedes_ttl(retention_s):
    policy = RetentionPolicy(retention_s)
    assert policy.grace_s + policy.sweep_interval_s < min(3600, policy.ttl_s - retention_s)
    assert policy.echo_rewrite_age_s < policy.grace_s
    assert RetentionPolicy.from_ttl(policy.ttl_s) == policy


def test_only_ancestors_of_retained_responses_are_reachable():
    parent_keys = {"root": None, "middle": "root", "branch": "root", "single": None, "orphan": "deleted"}
    assert select_unreachable_responses(parent_keys, {hash("middle"), hash("orphan")}) == {"branch", "single"}
