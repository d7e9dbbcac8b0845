"""Finds the request that crashes a worker or an engine, among those that only shared it. No I/O.

One crash proves nothing, so each request that had no output becomes a suspect. Suspects are retried one at a time, and
are cleared as soon as they get past the component that crashed. One that crashes it again alone is quarantined.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from hashlib import blake2b

import msgspec
from cachetools import TTLCache
from msgspec.structs import replace

from tokenbus.schemas.bus_messages import Component
from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.request import InferenceRequest

# How long a suspect's attempt holds back the other suspects. Longer than the detection of a worker's crash.
ISOLATION_TIMEOUT_S = 4
MAX_FIRST_WAIT_S = 5  # After a single crash, a suspect waits at most this long for its turn.
# A request can also crash the engine just after its first tokens. It is quarantined after this many engine crashes
# during which its output grew by fewer than MIN_PROGRESS_TOKENS each.
MAX_CONSECUTIVE_CRASHES = 6
MIN_PROGRESS_TOKENS = 8
QUARANTINE_TTL_S = 600
MAX_QUARANTINED_REQUESTS = 100
REQUEST_QUARANTINED = ErrorInfo(
    500,
    "worker_crashed",
    f"This request crashed a worker or an engine repeatedly, and is rejected for {QUARANTINE_TTL_S // 60} minutes.",
)


@dataclass(slots=True)
class _Suspect:
    component: Component
    crash_count: int
    crash_time: float
    start_time: float | None = None  # Of its running attempt.
    has_shared_crash: bool = False  # Another suspect ran during the crash that ends the running attempt.


class SuspectTracker:
    """A `key` identifies one request across its attempts."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._suspects: dict[Hashable, _Suspect] = {}
        self._last_admitted: dict[Component, _Suspect] = {}
        self._crash_streaks: dict[Hashable, tuple[int, int]] = {}  # The crash count, and the token count at the last.

    def is_suspect(self, key: Hashable) -> bool:
        return key in self._suspects

    def record_crash(
        self, key: Hashable, component: Component, *, token_count: int = 0, has_new_tokens: bool = False
    ) -> bool:
        """Record that `component` crashed during an attempt, and return whether the request is the cause.

        `token_count` is the request's output so far, and `has_new_tokens` is whether that attempt added to it.
        """
        if component == "engine":
            crash_count, previous_token_count = self._crash_streaks.get(key, (0, 0))
            crash_count = crash_count + 1 if token_count - previous_token_count < MIN_PROGRESS_TOKENS else 0
            self._crash_streaks[key] = (crash_count, token_count)
            if crash_count >= MAX_CONSECUTIVE_CRASHES:
                return True
        return not has_new_tokens and self._add_suspect(key, component)

    def _add_suspect(self, key: Hashable, component: Component) -> bool:
        """Return whether the request was already the only running suspect for `component`."""
        now = self._clock()
        crash_count = 1
        is_cause = False
        previous = self._suspects.get(key)
        if previous and previous.component == component and not _has_survived_replay(previous, now):
            crash_count = previous.crash_count + 1
            if not previous.has_shared_crash:
                running_suspects = self._list_running_suspects(component)
                is_cause = len(running_suspects) == 1
                for suspect in running_suspects:
                    suspect.has_shared_crash = True
        self.remove_suspect(key)
        self._suspects[key] = _Suspect(component, crash_count, crash_time=now)
        return is_cause

    def admit_attempt(self, key: Hashable) -> bool:
        """Return whether the request may start an attempt now, and if so, record that it does."""
        suspect = self._suspects.get(key)
        if suspect is None:
            return True
        now = self._clock()
        last_admitted = self._last_admitted.get(suspect.component)
        last_start_time = last_admitted.start_time if last_admitted else None
        if last_start_time is None or now - last_start_time >= ISOLATION_TIMEOUT_S:
            self._last_admitted[suspect.component] = suspect
        elif suspect.crash_count > 1 or now - suspect.crash_time < MAX_FIRST_WAIT_S:
            return False
        suspect.start_time = now
        suspect.has_shared_crash = False
        return True

    def record_progress(self, key: Hashable, *, has_token: bool) -> None:
        """Record that the attempt has passed the workers and waits for the engine, or has its first token."""
        if (suspect := self._suspects.get(key)) and (has_token or suspect.component != "engine"):
            self.remove_suspect(key)

    def end_attempt(self, key: Hashable) -> None:
        if suspect := self._suspects.get(key):
            suspect.start_time = None

    def remove_request(self, key: Hashable) -> None:
        self.remove_suspect(key)
        self._crash_streaks.pop(key, None)

    def remove_suspect(self, key: Hashable) -> None:
        """Clear the request, which has got past the component that crashed."""
        if suspect := self._suspects.pop(key, None):
            suspect.start_time = None

    def _list_running_suspects(self, component: Component) -> list[_Suspect]:
        return [
            suspect
            for suspect in self._suspects.values()
            if suspect.component == component and suspect.start_time is not None
        ]


def _has_survived_replay(suspect: _Suspect, now: float) -> bool:
    """Postprocess gets the tokens that crashed its predecessor at once, so a later crash has another cause."""
    return (
        suspect.component == "postprocess"
        and suspect.start_time is not None
        and now - suspect.start_time > ISOLATION_TIMEOUT_S
    )


class Quarantine:
    """The requests that are rejected without being run."""

    def __init__(self, clock: Callable[[], float]) -> None:
        # Both map a fingerprint to its tenant. The second holds the entries of the other coordinators.
        self.local_entries = TTLCache[bytes, str](MAX_QUARANTINED_REQUESTS, QUARANTINE_TTL_S, clock)
        self._entries: dict[bytes, str] = {}

    def add_request(self, request: InferenceRequest) -> None:
        fingerprint = _compute_fingerprint(request)
        self.local_entries[fingerprint] = self._entries[fingerprint] = request.params.tenant

    def refresh_entries(self, remote_entries: dict[bytes, str]) -> None:
        """Drop the expired entries, and replace those of the other coordinators with `remote_entries`."""
        self._entries = remote_entries | dict(self.local_entries)

    def contains_request(self, request: InferenceRequest) -> bool:
        """Hash `request` only if its tenant has an entry."""
        return request.params.tenant in self._entries.values() and _compute_fingerprint(request) in self._entries


def _compute_fingerprint(request: InferenceRequest) -> bytes:
    """Return a digest that is equal for a client's retries of `request`, and for all its choices."""
    params = request.params
    fields = (params.tenant, params.model, replace(params.sampling, seed=None), params.stop, request.input)
    return blake2b(msgspec.msgpack.encode(fields), digest_size=16).digest()
