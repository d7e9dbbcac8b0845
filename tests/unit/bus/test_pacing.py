"""The delay with which the pacer batches the messages of a frequent sender."""

import pytest

from tokenbus.bus.pacing import BURST_SIZE, SEND_INTERVAL_S, Pacer

BUSY_GAP_S = 0.0005  # The time between the sends of a busy sender.


def simulate_sends(gap_s, batch_size, send_count=1000):
    """Return the delay of each send, for sends `gap_s` apart where every delay collects `batch_size` messages."""
    pacer = Pacer()
    now = 1.0
    delays = []
    for _ in range(send_count):
        delay = pacer.reserve_send(now)
        if delay:
            pacer.record_batch(batch_size, now)
        delays.append(delay)
        now += delay + gap_s
    return delays


def test_pacer_adds_no_delay_for_a_burst_or_a_slow_sender():
    assert not any(simulate_sends(gap_s=0.0001, batch_size=5, send_count=BURST_SIZE))
    assert not any(simulate_sends(gap_s=SEND_INTERVAL_S * 1.1, batch_size=5))


def test_pacer_delays_at_most_one_interval_when_sender_is_busy():
    delays = simulate_sends(BUSY_GAP_S, batch_size=5)
    assert max(delays) <= SEND_INTERVAL_S
    assert delays[-1] == pytest.approx(SEND_INTERVAL_S - BUSY_GAP_S)


def test_pacer_suspends_delay_when_batches_have_one_message():
    send_count = 10_000
    unpaced_duration_s = send_count * BUSY_GAP_S
    assert sum(simulate_sends(BUSY_GAP_S, batch_size=1, send_count=send_count)) < 0.03 * unpaced_duration_s
