"""An isolated line shares its engine with no line of another jobs worker, so that a crash has only one suspect."""

import asyncio
from types import SimpleNamespace

import pytest

from tokenbus.bus.signal import Signal
from tokenbus.schemas.membership import EngineLoad, Heartbeat
from tokenbus.workers.jobs.scheduler import BatchScheduler
from tokenbus.workers.jobs.scheduling_policy import can_run_isolated

ENGINE_URL = "grpc://engine"


def make_heartbeat(name, **fields):
    return Heartbeat(name=name, role="jobs", epoch=0, **fields)


@pytest.mark.parametrize(
    ("peer", "expected"),
    [
        (make_heartbeat("a", running_line_counts={ENGINE_URL: 1}), False),
        (make_heartbeat("a", running_line_counts={"other": 1}, isolation_claim=("other", 1)), True),
        (make_heartbeat("c", isolation_claim=(ENGINE_URL, 1)), False),
        (make_heartbeat("a", isolation_claim=(ENGINE_URL, 3)), True),
        (make_heartbeat("a", isolation_claim=(ENGINE_URL, 2)), False),
        (make_heartbeat("c", isolation_claim=(ENGINE_URL, 2)), True),
    ],
)
def test_earliest_claim_runs_when_engine_has_no_other_line(peer, expected):
    assert can_run_isolated("b", (ENGINE_URL, 2), [peer]) is expected


def create_schedulers(names):
    """Return one scheduler for each of `names`. A requested heartbeat is delivered in the next loop iteration."""
    dispatcher = Heartbeat(name="d", role="dispatch", epoch=0, engines={ENGINE_URL: EngineLoad("m", 64, 0, 0)})
    memberships = {}

    def send_heartbeats():
        for name, sender in memberships.items():
            heartbeat = make_heartbeat(name)
            sender.heartbeat_sending.emit(heartbeat)
            for receiver in memberships.values():
                if receiver is not sender:
                    receiver.members[name] = heartbeat
                    receiver.heartbeat_received.emit()

    for name in names:
        memberships[name] = SimpleNamespace(
            members={"d": dispatcher},
            heartbeat_sending=Signal(),
            heartbeat_received=Signal(),
            request_heartbeat=lambda: asyncio.get_running_loop().call_soon(send_heartbeats),
        )
    schedulers = [BatchScheduler(SimpleNamespace(name=name, membership=memberships[name])) for name in names]
    return schedulers, send_heartbeats


def test_isolated_lines_never_overlap_with_lines_of_other_workers(monkeypatch):
    monkeypatch.setattr("tokenbus.workers.jobs.scheduler.HEARTBEAT_INTERVAL_S", 0.01)
    running_lines = []

    async def run_all_lines():
        schedulers, send_heartbeats = create_schedulers("abc")

        async def run_lines(scheduler, is_isolated):
            for rank in range(3):
                async with scheduler.acquire_slot("m", batch_id="b", rank=rank, is_isolated=is_isolated):
                    running_lines.append(is_isolated)
                    await asyncio.sleep(0.02)
                    assert len(running_lines) == 1
                    running_lines.remove(is_isolated)
                send_heartbeats()

        async with asyncio.timeout(30):
            await asyncio.gather(*map(run_lines, schedulers, (True, True, False), strict=True))

    asyncio.run(run_all_lines())
