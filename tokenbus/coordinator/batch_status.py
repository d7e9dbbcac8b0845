"""Explains why a batch makes no progress. No I/O."""

from collections.abc import Iterable

from tokenbus.schemas.membership import Heartbeat
from tokenbus.schemas.stored.batches import Batch


def get_waiting_reason(batch: Batch, members: Iterable[Heartbeat]) -> str | None:
    """Return why lines of `batch` cannot start, according to the heartbeats of `members`, or None if they can."""
    if batch.has_ended:
        return None
    jobs_workers = [member for member in members if member.role == "jobs"]
    if not jobs_workers:
        return "No jobs worker is live."
    return next(filter(None, (worker.batch_waiting_reasons.get(batch.id) for worker in jobs_workers)), None)
