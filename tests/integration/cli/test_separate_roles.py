"""Roles started as separate commands, with an external broker."""

import pytest

from tests.support.api_variants import API_VARIANTS
from tests.support.mock_vllm import MockVllmEngine
from tests.support.raw_http import assert_error_response
from tests.support.stack import BROKER_PROCESS, Stack, create_ingress, create_worker
from tests.support.waiting import wait_until


def assert_unavailable(server, model_name):
    assert (server.get_status("/health/live"), server.get_status("/health/ready")) == (200, 503)
    for api_variant in API_VARIANTS:
        response = server.http.post(api_variant.path, json=api_variant.build_body(model_name))
        assert_error_response(response, 503)
        assert int(response.headers["retry-after"]) > 0


@pytest.fixture
def mock_engine(enter_context, model):
    return enter_context(MockVllmEngine(model))


def test_ingress_returns_503_until_every_role_has_joined(enter_context, broker, mock_engine, tmp_path):
    server = enter_context(create_ingress(tmp_path / "ingress", broker))
    server.wait_until_live()
    assert_unavailable(server, mock_engine.name)

    enter_context(create_worker(tmp_path / "preprocess", broker, "preprocess"))
    enter_context(create_worker(tmp_path / "dispatch", broker, "dispatch", "--backend", mock_engine.url))
    wait_until(lambda: "No postprocess worker" in server.http.get("/health/ready").text, "the other workers to join")
    assert_unavailable(server, mock_engine.name)

    enter_context(create_worker(tmp_path / "postprocess", broker, "postprocess"))
    server.wait_until_ready()
    for api_variant in API_VARIANTS:
        assert api_variant.send_prompt(server.client, mock_engine.name).content == "Hello there."


def test_response_chain_continues_across_stacks_sharing_broker(enter_context, broker, mock_engine, tmp_path):
    first_stack = enter_context(Stack(tmp_path / "first", mock_engine, options=("--nats", broker)))
    second_stack = enter_context(Stack(tmp_path / "second", mock_engine, options=("--nats", broker)))
    assert BROKER_PROCESS not in {process.name() for process in first_stack.list_processes()}
    first_response = first_stack.client.responses.create(model=mock_engine.name, input="first question")
    second_response = second_stack.client.responses.create(
        model=mock_engine.name, input="second question", previous_response_id=first_response.id
    )

    second_stack.kill()
    first_stack.client.responses.create(
        model=mock_engine.name, input="third question", previous_response_id=second_response.id
    )
    questions = ["first question", "second question", "third question"]
    assert [mock_engine.last_request.prompt.count(question) for question in questions] == [1, 1, 1]


def test_ingress_returns_503_while_engine_is_down(enter_context, mock_engine, tmp_path):
    stack = enter_context(Stack(tmp_path, mock_engine))
    mock_engine.stop()
    wait_until(lambda: stack.get_status("/health/ready") == 503, "the engine to be reported unavailable")
    assert_unavailable(stack, mock_engine.name)

    mock_engine.start()
    stack.wait_until_ready()
    assert API_VARIANTS[0].send_prompt(stack.client, mock_engine.name).content == "Hello there."
