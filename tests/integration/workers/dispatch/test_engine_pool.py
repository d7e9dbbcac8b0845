"""Routing across several engines, and configuration reload."""

import json

import grpc
import openai
import pytest

from tests.support.api_variants import NON_STREAMING, STREAMING
from tests.support.metrics import wait_for_engines
from tests.support.mock_vllm import MockVllmEngine
from tests.support.raw_http import assert_error_response, make_auth_headers
from tests.support.script import Fail, Latch
from tests.support.stack import Stack
from tests.support.waiting import wait_until
from tokenbus.coordinator.recovery import MAX_RETRIES

# Resolves engines.test from a hosts file. uvloop bypasses socket.getaddrinfo, so asyncio's loop replaces it.
RESOLVER_SOURCE = """
import asyncio, pathlib, socket, uvloop
uvloop.run = asyncio.run
resolve = socket.getaddrinfo
def getaddrinfo(host, *args, **kwargs):
    hosts = pathlib.Path(__file__).with_name("hosts").read_text().split() if host == "engines.test" else [host]
    return [address for name in hosts for address in resolve(name, *args, **kwargs)]
socket.getaddrinfo = getaddrinfo
"""


def write_config(stack, *backends, **extra_settings):
    settings = {"backend": backends, **extra_settings}
    lines = [f"{name} = {json.dumps(value)}\n" for name, value in settings.items()]
    (stack.directory / "tokenbus.toml").write_text("".join(lines))


@pytest.fixture(scope="module")
def shared_stack(small_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stack")
    (directory / "sitecustomize.py").write_text(RESOLVER_SOURCE)
    options = ("--config", directory / "tokenbus.toml", "--max-requests", 3)
    with MockVllmEngine(small_model) as first_engine, MockVllmEngine(small_model) as second_engine:
        stack = Stack(directory, options=options, env={"PYTHONPATH": str(directory)})
        stack.engines = first_engine, second_engine
        write_config(stack, first_engine.url, second_engine.url)
        with stack:
            wait_for_engines(stack, first_engine.url, second_engine.url)
            yield stack


def get_request_counts(engines):
    return [len(engine.requests) for engine in engines]


def test_router_pins_long_shared_prefix_and_balances_short_prompts(stack, client, engine):
    for request_index in range(4):
        NON_STREAMING.send_prompt(client, engine.name, "A long story. " * 200 + str(request_index))
    assert sorted(get_request_counts(stack.engines)) == [0, 4]
    for request_index in range(4):
        NON_STREAMING.send_prompt(client, engine.name, str(request_index))
    assert sorted(get_request_counts(stack.engines)) == [2, 6]


def test_full_queue_returns_429_with_retry_after(stack, client, engine):
    for pool_engine in stack.engines:
        pool_engine.set_response(["One", Latch()], prompt_contains="hold")
    streams = [STREAMING.send_request(client, engine.name, "hold") for _ in range(3)]
    response = stack.http.post(NON_STREAMING.path, json=NON_STREAMING.build_body(engine.name))
    assert assert_error_response(response, 429)["code"] == "overloaded" and int(response.headers["retry-after"]) > 0
    for stream in streams:
        stream.close()
    for pool_engine in stack.engines:
        pool_engine.wait_until_idle()
    assert NON_STREAMING.send_prompt(client, engine.name).content == "Hello there."


def test_circuit_breaker_avoids_failing_engine_until_it_recovers(stack, client, engine):
    engine.set_response([Fail(grpc.StatusCode.INTERNAL)])
    for request_index in range(20):
        assert NON_STREAMING.send_prompt(client, engine.name, str(request_index)).content == "Hello there."
    assert 1 <= len(engine.requests) <= 5
    engine.set_response("Recovered.")
    wait_until(
        lambda: NON_STREAMING.send_prompt(client, engine.name).content == "Recovered.", "the engine to be tried again"
    )


def test_request_fails_after_max_retries_without_affecting_later_requests(stack, client, engine):
    for pool_engine in stack.engines:
        pool_engine.set_response([Fail(grpc.StatusCode.INTERNAL)], prompt_contains="always-fails")
    with pytest.raises(openai.InternalServerError):
        NON_STREAMING.send_prompt(client, engine.name, "always-fails")
    assert sum(get_request_counts(stack.engines)) == 1 + MAX_RETRIES
    assert NON_STREAMING.send_prompt(client, engine.name).content == "Hello there."


def test_pool_reloads_engines_when_config_or_dns_changes(stack, client, engine, small_model, enter_context):
    first_dns_engine = enter_context(MockVllmEngine(small_model, host="127.0.0.2"))
    second_dns_engine = enter_context(MockVllmEngine(small_model, host="127.0.0.3", port=first_dns_engine.port))
    urls = [f"grpc://{pool_engine.host}:{pool_engine.port}" for pool_engine in (first_dns_engine, second_dns_engine)]
    latch = Latch()
    for pool_engine in stack.engines:
        pool_engine.set_response(["One", latch, " two"])
    stream = STREAMING.send_request(client, engine.name)

    (stack.directory / "hosts").write_text("127.0.0.2 127.0.0.3")
    write_config(stack, f"grpc://engines.test:{first_dns_engine.port}")
    wait_for_engines(stack, *urls)
    for request_index in range(4):
        wait_until(lambda: stack.get_status("/health/ready") == 200, "the model to be ready")
        NON_STREAMING.send_prompt(client, engine.name, str(request_index))
    assert get_request_counts([first_dns_engine, second_dns_engine]) == [2, 2]
    latch.release()
    assert STREAMING.normalize_response(list(stream)).content == "One two"
    assert sum(get_request_counts(stack.engines)) == 1  # The removed engine finished its stream.

    (stack.directory / "hosts").write_text("127.0.0.3")
    wait_for_engines(stack, urls[1])
    original_urls = [pool_engine.url for pool_engine in stack.engines]  # The next test needs a ready stack.
    write_config(stack, *original_urls)
    wait_for_engines(stack, *original_urls)


def test_api_keys_reload_without_disabling_authentication_when_config_is_invalid_or_has_no_keys(stack):
    def get_models_status(api_key):
        return stack.http.get("/v1/models", headers=make_auth_headers(api_key)).status_code

    backends = [engine.url for engine in stack.engines]
    write_config(stack, *backends, api_key=["first-key"])
    wait_until(lambda: get_models_status("second-key") == 401, "authentication to be enabled")
    (stack.directory / "tokenbus.toml").write_text("api_key = [")
    wait_until(lambda: "not reloaded" in stack.log, "the reload error to be logged")
    assert get_models_status("first-key") == 200
    write_config(stack, *backends)
    wait_until(lambda: get_models_status("first-key") == 401, "the key to be revoked")
