import pytest

from tokenbus.workers.dispatch.progress import FREQUENT_COMPLETION_COUNT, ProgressMonitor, can_add_unobserved_request


def run_ticks(monitor, tick_count, *, message_count=0, prompt_tokens=10, has_alternative=True):
    for _ in range(tick_count):
        monitor.record_tick(
            message_count=message_count, longest_prompt_tokens=prompt_tokens, has_alternative=has_alternative
        )
    return monitor.state


@pytest.mark.parametrize(("seconds", "expected"), [(9, "ok"), (10, "silent"), (15, "suspect"), (31, "stalled")])
def test_engine_without_output_is_probed_then_avoided_then_stalled(seconds, expected):
    assert run_ticks(ProgressMonitor(), seconds) == expected


def test_only_recent_completions_count_as_frequent():
    monitor = ProgressMonitor()
    for _ in range(FREQUENT_COMPLETION_COUNT):
        assert not monitor.has_frequent_completions
        monitor.record_completion()
    for _ in range(2):
        assert monitor.has_frequent_completions
        run_ticks(monitor, 1)
    assert not monitor.has_frequent_completions


def test_idle_engine_is_not_judged():
    assert run_ticks(ProgressMonitor(), 1000, prompt_tokens=0) == "ok"


def test_any_output_resets_the_state():
    monitor = ProgressMonitor()
    assert run_ticks(monitor, 100) == run_ticks(monitor, 1, prompt_tokens=0, has_alternative=False) == "stalled"
    assert {run_ticks(monitor, 9, message_count=count) for count in range(1, 100)} == {"ok"}


@pytest.mark.parametrize("conditions", [{"prompt_tokens": 150_000}, {"has_alternative": False}])
def test_long_prefill_or_sole_engine_has_a_longer_timeout(conditions):
    monitor = ProgressMonitor()
    assert run_ticks(monitor, 290, **conditions) == "suspect"
    assert run_ticks(monitor, 60, **conditions) == "stalled"


@pytest.mark.parametrize(("slot_count", "expected"), [(0, 1), (4, 2), (256, 128)])
def test_unobserved_requests_never_fill_the_engine(slot_count, expected):
    is_unobserved = []
    for running_count in range(1000):
        is_unobserved.append(
            can_add_unobserved_request(
                unobserved_count=sum(is_unobserved), running_count=running_count, slot_count=slot_count
            )
        )
    assert sum(is_unobserved) == expected
    assert is_unobserved[0] and not all(is_unobserved[:9])
