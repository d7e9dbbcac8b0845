import pytest
from msgspec.structs import replace

from tests.unit.coordinator.test_request_state import PARAMS
from tokenbus.coordinator import quarantine
from tokenbus.coordinator.quarantine import Quarantine, SuspectTracker
from tokenbus.schemas.request import InferenceRequest, RawPrompt, SamplingParams

REQUEST = InferenceRequest(PARAMS, RawPrompt("poison"))


class FakeClock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def tracker(clock):
    return SuspectTracker(clock)


@pytest.mark.parametrize("component", ["preprocess", "dispatch", "engine", "postprocess"])
def test_second_crash_identifies_the_cause_among_many_requests(tracker, component):
    assert not any(tracker.record_crash(key, component) for key in ("first", "poison", "last"))
    assert tracker.admit_attempt("first") and not tracker.admit_attempt("poison")
    tracker.record_progress("first", has_token=True)
    assert tracker.admit_attempt("poison") and not tracker.admit_attempt("last")
    assert tracker.admit_attempt("unrelated")
    assert tracker.record_crash("poison", component)
    assert tracker.admit_attempt("last")


@pytest.mark.parametrize(("component", "has_token"), [("engine", True), ("preprocess", False), ("dispatch", False)])
def test_request_that_passes_the_component_survives_any_number_of_crashes(tracker, component, has_token):
    for crash_index in range(10):
        assert not tracker.record_crash("innocent", component, token_count=crash_index * quarantine.MIN_PROGRESS_TOKENS)
        assert tracker.admit_attempt("innocent")
        tracker.record_progress("innocent", has_token=has_token)


def test_reaching_dispatch_does_not_clear_a_suspect_of_an_engine_crash(tracker):
    tracker.record_crash("poison", "engine")
    tracker.admit_attempt("poison")
    tracker.record_progress("poison", has_token=False)
    assert tracker.record_crash("poison", "engine")


def test_crashes_of_different_components_do_not_add_up(tracker):
    for component in ("preprocess", "engine", "postprocess"):
        assert not tracker.record_crash("innocent", component)
        assert tracker.admit_attempt("innocent")


def test_shared_second_crash_blames_nobody_and_enforces_isolation(tracker, clock):
    keys = ("poison", "innocent")
    for key in keys:
        tracker.record_crash(key, "engine")
    clock.now += quarantine.MAX_FIRST_WAIT_S
    assert all(tracker.admit_attempt(key) for key in keys)
    assert not any(tracker.record_crash(key, "engine") for key in keys)
    clock.now += quarantine.MAX_FIRST_WAIT_S
    assert [tracker.admit_attempt(key) for key in keys] == [True, False]
    assert tracker.record_crash("poison", "engine")


def test_slow_or_failed_attempt_does_not_block_other_suspects(tracker, clock):
    for key in ("failed", "slow", "last"):
        tracker.record_crash(key, "engine")
    tracker.admit_attempt("failed")
    tracker.end_attempt("failed")
    assert tracker.admit_attempt("slow")
    clock.now += quarantine.ISOLATION_TIMEOUT_S
    assert tracker.admit_attempt("last")


def test_late_postprocess_crash_is_not_attributed_to_the_replay(tracker, clock):
    for _ in range(3):
        assert not tracker.record_crash("innocent", "postprocess")
        tracker.admit_attempt("innocent")
        clock.now += quarantine.ISOLATION_TIMEOUT_S + 1


@pytest.mark.parametrize(("tokens_per_attempt", "is_cause"), [(1, True), (quarantine.MIN_PROGRESS_TOKENS, False)])
def test_request_that_crashes_the_engine_after_each_first_token_is_stopped(tracker, tokens_per_attempt, is_cause):
    results = [
        tracker.record_crash("key", "engine", token_count=(index + 1) * tokens_per_attempt, has_new_tokens=True)
        for index in range(quarantine.MAX_CONSECUTIVE_CRASHES)
    ]
    assert not any(results[:-1]) and results[-1] is is_cause


def test_quarantine_matches_only_retries_of_the_same_tenant_until_it_expires(clock):
    local = Quarantine(clock)
    remote = Quarantine(clock)
    local.add_request(REQUEST)
    remote.refresh_entries(dict(local.local_entries))
    retry = replace(REQUEST, params=replace(PARAMS, id="chatcmpl-2", created=5, sampling=SamplingParams(seed=8)))
    assert local.contains_request(retry) and remote.contains_request(retry)
    assert not local.contains_request(replace(REQUEST, input=RawPrompt("other")))
    assert not local.contains_request(replace(REQUEST, params=replace(PARAMS, tenant="other")))
    clock.now += quarantine.QUARANTINE_TTL_S + 1
    local.refresh_entries({})
    assert not local.contains_request(retry)
