"""Cache-aware selection of an engine."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from tokenbus.schemas.bus_messages import PACKED_ID_BYTES
from tokenbus.workers.dispatch import routing
from tokenbus.workers.dispatch.routing import CacheAwareRouter


@dataclass
class StubEngine:
    url: str
    load: int = 0


def make_prompt(seed, token_count=2000):
    """Return `token_count` packed token ids, determined by `seed`."""
    return random.Random(seed).randbytes(token_count * PACKED_ID_BYTES)


@pytest.fixture
def engines():
    return [StubEngine(name) for name in "abcd"]


def test_router_uses_round_robin_when_prompts_are_new_and_engines_idle(engines):
    router = CacheAwareRouter()
    assert [router.select_engine(make_prompt(index), engines, index + 1).url for index in range(8)] == list("abcdabcd")


def test_router_prefers_busier_engine_when_it_has_the_prefix_cached(engines):
    router = CacheAwareRouter()
    cached_engine = router.select_engine(make_prompt(1), engines, 1)
    cached_engine.load = 3
    assert router.select_engine(make_prompt(1) + make_prompt(2), engines, 2) is cached_engine


@pytest.mark.parametrize(("token_count", "expects_cached_engine"), [(2000, False), (100_000, True)])
def test_router_keeps_only_long_prompts_on_an_overloaded_engine(engines, token_count, expects_cached_engine):
    router = CacheAwareRouter()
    cached_engine = router.select_engine(make_prompt(1, token_count), engines, 1)
    cached_engine.load = 20
    assert (router.select_engine(make_prompt(1, token_count), engines, 2) is cached_engine) == expects_cached_engine


def test_router_balances_load_when_a_burst_shares_one_system_prompt(engines):
    router = CacheAwareRouter()
    for index in range(40):
        router.select_engine(make_prompt("system", 20_000) + make_prompt(index), engines, 1 + index / 100).load += 1
    assert min(engine.load for engine in engines) >= 8


def test_router_ignores_equal_blocks_when_their_prefix_differs(engines):
    router = CacheAwareRouter()
    selection_counts = Counter(
        router.select_engine(make_prompt(index, 128) + make_prompt("tail"), engines, index + 1).url
        for index in range(4)
    )
    assert len(selection_counts) == 4


def test_router_forgets_prefixes_when_engine_is_removed(engines):
    router = CacheAwareRouter()
    cached_engine = router.select_engine(make_prompt(1), engines, 1)
    router.retain_engines([engine.url for engine in engines if engine is not cached_engine])
    cached_engine.load = 1
    assert router.select_engine(make_prompt(1), engines, 2) is not cached_engine


def test_router_evicts_least_recently_used_prefixes_when_full(engines, monkeypatch):
    monkeypatch.setattr(routing, "MAX_TRACKED_BLOCKS", 200)
    router = CacheAwareRouter()
    old_engine, recently_used_engine = (router.select_engine(make_prompt(name), engines, 1) for name in ("old", "used"))
    old_engine.load = recently_used_engine.load = 1
    for index in range(30):
        router.select_engine(make_prompt(index), engines, index + 2)
        assert router.select_engine(make_prompt("used"), engines, index + 2) is recently_used_engine
    assert router.select_engine(make_prompt("old"), engines, 40) is not old_engine
