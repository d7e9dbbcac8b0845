"""Engines that crash, stall or are replaced under running requests."""

import contextlib
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest

from tests.support.api_variants import NON_STREAMING, STREAMING
from tests.support.metrics import wait_for_engines
from tests.support.mock_vllm import MockVllmEngine
from tests.support.model import ModelFixture
from tests.support.script import Fail, Latch, Pause
from tests.support.stack import Stack
from tests.support.waiting import wait_until
from tokenbus.coordinator.recovery import MAX_RETRIES

# With the real clock divided by 20, a stall is detected after 1.5 s.
SHORT_TIMEOUTS_SOURCE = """
import sys
if "dispatch" in sys.orig_argv:
    from tokenbus.workers.dispatch import progress
    progress.CHECK_INTERVAL_S /= 20
    progress.PROBE_DELAY_S /= 100
    progress.SUSPICION_DELAY_S /= 20
    progress.STALL_TIMEOUT_S /= 20
"""


@pytest.fixture(scope="module")
def shared_stack(small_model, tmp_path_factory):
    """Two engines for one model, and a third that is the only one for its model."""
    directory = tmp_path_factory.mktemp("stack")
    (directory / "sitecustomize.py").write_text(SHORT_TIMEOUTS_SOURCE)
    with contextlib.ExitStack() as exit_stack:
        engines = [
            exit_stack.enter_context(MockVllmEngine(small_model, name=name)) for name in ("pair", "pair", "sole")
        ]
        stack = exit_stack.enter_context(Stack(directory, *engines, env={"PYTHONPATH": str(directory)}))
        wait_for_engines(stack, *(engine.url for engine in engines))
        yield stack


@pytest.fixture
def engine(stack):
    wait_until(lambda: "sole" in stack.list_models(), "the model to be ready")
    return stack.engines[2]


def restart_engine(engine):
    engine.stop()
    engine.wait_until_idle()
    engine.start()


def start_stream(client, engine, **fields):
    """Return a stream that has delivered its first content."""
    stream = STREAMING.send_request(client, engine.name, **fields)
    while not STREAMING.get_content_delta(next(stream)):
        pass
    return stream


def test_stalled_engine_loses_its_requests_and_returns_when_it_generates(stack, client):
    stalled_engine, healthy_engine, sole_engine = stack.engines
    latch = Latch()
    healthy_engine.set_response([latch, "Done."])
    stalled_engine.is_stalled = True
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(NON_STREAMING.send_prompt, client, "pair", str(index)) for index in range(2)]
        # The healthy engine has sent no output for as long, but answers its probes.
        healthy_engine.wait_until_running(2)
        latch.release()
        assert [future.result().content for future in futures] == ["Done."] * 2
    assert healthy_engine.probe_count and len(healthy_engine.requests) == 2
    assert f"{stalled_engine.url} passes health checks but generates no tokens" in stack.log
    wait_for_engines(stack, healthy_engine.url, sole_engine.url)
    stalled_engine.is_stalled = False
    wait_for_engines(stack, *(engine.url for engine in stack.engines))


def test_request_that_crashes_the_engine_is_quarantined_and_others_recover(client, engine):
    latch = Latch()
    engine.set_response(["One", latch, " two"])
    engine.set_response([Latch()], prompt_contains="poison")

    def is_poison_running():
        return any("poison" in request.prompt for request in engine.running_requests)

    with ThreadPoolExecutor() as pool:
        innocent = pool.submit(NON_STREAMING.send_prompt, client, engine.name)
        engine.wait_until_running()
        poison = pool.submit(NON_STREAMING.send_prompt, client, engine.name, "poison")
        for _ in range(2):
            wait_until(is_poison_running, "the engine to get the poison request")
            restart_engine(engine)
        assert poison.exception().code == "worker_crashed"
        latch.release()
        assert innocent.result().content == "One two"
    with pytest.raises(openai.InternalServerError, match="crashed a worker or an engine"):
        NON_STREAMING.send_prompt(client, engine.name, "poison")
    assert sum("poison" in request.prompt for request in engine.requests) == 2


def test_suspect_is_not_blamed_for_an_engine_that_had_already_failed(client, engine):
    latch = Latch()
    engine.set_response([latch, "Done."])
    with ThreadPoolExecutor() as pool:
        future = pool.submit(NON_STREAMING.send_prompt, client, engine.name)
        engine.wait_until_running()
        engine.is_stalled = True
        restart_engine(engine)
        wait_until(lambda: engine.stalled_call_count, "the retry")
        restart_engine(engine)
        engine.is_stalled = False
        latch.release()
        assert future.result().content == "Done."


def test_seeded_stream_gets_a_retryable_error_instead_of_a_different_result(client, engine):
    engine.set_response(["One", Latch()])
    stream = start_stream(client, engine, seed=1)
    restart_engine(engine)
    with pytest.raises(openai.APIError, match="crashed or hung"):
        list(stream)
    assert len(engine.requests) == 1


def test_seeded_stream_without_output_starts_again(client, engine):
    latch = Latch()
    engine.set_response(["<think>", latch, "hm</think>Done."])
    stream = STREAMING.send_request(client, engine.name, seed=1)
    restart_engine(engine)
    latch.release()
    assert STREAMING.normalize_response(list(stream)).content == "Done."
    assert engine.requests[0].prompt == engine.last_request.prompt


def test_retry_of_a_non_streaming_request_keeps_its_tokens_through_further_failures(client, engine):
    failures = [[" a", Pause(0.05), Fail(grpc.StatusCode.UNAVAILABLE, times=1)] for _ in range(MAX_RETRIES + 2)]
    engine.set_response(list(itertools.chain.from_iterable(failures)))
    assert NON_STREAMING.send_prompt(client, engine.name).content.split() == ["a"] * len(failures)
    assert engine.last_request.resumed_token_count


def test_optional_logit_bias_is_dropped_if_the_engine_rejects_it(client, engine):
    rejection = "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding."
    engine.set_response([Fail(grpc.StatusCode.INVALID_ARGUMENT, rejection, times=1), "Done."])
    tools = [{"type": "function", "function": {"name": "find"}}]
    assert NON_STREAMING.send_prompt(client, engine.name, tools=tools, tool_choice="none").content == "Done."
    assert [bool(request.sampling.logit_bias) for request in engine.requests] == [True, False]


def copy_model(model, directory):
    """Return a copy of `model` whose tokenizer has the ids of "a" and "b" swapped."""
    shutil.copytree(model.directory, directory)
    spec = json.loads(model.tokenizer_json)
    vocab = spec["model"]["vocab"]
    vocab |= {"a": vocab["b"], "b": vocab["a"]}
    (directory / "tokenizer.json").write_text(json.dumps(spec))
    return ModelFixture(directory)


def wait_for_output(client, engine, expected):
    """Wait until a request succeeds. None may return other content than `expected`."""

    def send_request():
        with contextlib.suppress(openai.InternalServerError):
            return NON_STREAMING.send_prompt(client, engine.name)

    assert wait_until(send_request, "the model to be ready").content == expected


def test_tokenizer_is_verified_on_a_new_connection_and_no_stream_resumes_under_another(
    client, engine, small_model, tmp_path
):
    engine.set_response(["One", Latch()])
    stream = start_stream(client, engine)
    background_stream = client.responses.create(model=engine.name, input="Hi", background=True, stream=True)
    next(event for event in background_stream if event.type == "response.output_text.delta")
    other_model = copy_model(small_model, tmp_path / "other")
    other_model.directory = small_model.directory  # The engine describes both models identically.
    other_model.archive = ModelFixture(tmp_path / "other").archive
    engine.model = other_model
    engine.set_response([other_model.encode_bytes(b"ab")])
    restart_engine(engine)
    for interrupted_stream in (stream, background_stream):
        with pytest.raises(openai.APIError, match="another tokenizer"):
            list(interrupted_stream)
    assert len(engine.requests) == 2
    wait_for_output(client, engine, "ab")


def test_model_is_withdrawn_if_its_replacement_on_the_same_connection_is_unusable(stack, engine, small_model, tmp_path):
    broken_model = copy_model(small_model, tmp_path / "broken")
    (broken_model.directory / "tokenizer.json").unlink()
    engine.model = broken_model
    wait_until(lambda: engine.name not in stack.list_models(), "the model to be withdrawn")
    with pytest.raises(openai.InternalServerError, match=r"'sole' has no engine.*cannot be used"):
        NON_STREAMING.send_prompt(stack.client, engine.name)
