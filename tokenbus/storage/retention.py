"""The periods that follow from --retention, and the rule for which responses have expired."""

from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import NamedTuple

DEFAULT_RETENTION_S = timedelta(days=30).total_seconds()
# Each erased message costs the broker an fsync, during which it serves no other call to that stream.
MAX_CONCURRENT_DELETES = 4

_RENEWAL_FRACTION = 0.5
_MAX_GRACE_S = timedelta(minutes=30).total_seconds()
_MAX_GRACE_FRACTION = 0.25


class RetentionPolicy(NamedTuple):
    retention_s: float

    @classmethod
    def from_ttl(cls, ttl_s: float) -> RetentionPolicy:
        return cls(ttl_s / (1 + _RENEWAL_FRACTION))

    @property
    def renewal_age_s(self) -> float:
        """The age at which a record that is still needed is rewritten."""
        return self.retention_s * _RENEWAL_FRACTION

    @property
    def ttl_s(self) -> float:
        """The bucket's TTL, with which a renewed record outlives every record that depends on it."""
        return self.retention_s + self.renewal_age_s

    @property
    def grace_s(self) -> float:
        """How long the sweeper keeps an unneeded record, because a request in flight may still refer to it."""
        return min(_MAX_GRACE_S, self.retention_s * _MAX_GRACE_FRACTION)

    @property
    def sweep_interval_s(self) -> float:
        return self.grace_s / 2

    @property
    def echo_rewrite_age_s(self) -> float:
        """Less than `grace_s`, so that the sweeper never erases echoed fields that a writer assumes to exist."""
        return self.grace_s / 2


def select_unreachable_responses(
    expired_parent_keys: Mapping[str, str | None], retained_parent_hashes: Collection[int]
) -> set[str]:
    """Return the keys of the expired responses that are not an ancestor of a retained response.

    `expired_parent_keys` maps each expired response's key to its parent's. `retained_parent_hashes` has the hash() of
    each retained response's parent key, which takes less memory than the key.
    """
    unreachable_keys = set(expired_parent_keys)
    for key in expired_parent_keys:
        ancestor_key = key if hash(key) in retained_parent_hashes else None
        while ancestor_key and ancestor_key in unreachable_keys:
            unreachable_keys.remove(ancestor_key)
            ancestor_key = expired_parent_keys[ancestor_key]
    return unreachable_keys
