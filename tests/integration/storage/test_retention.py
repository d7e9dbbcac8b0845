"""Stored responses expire, but an active chain retains their turns."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.api_variants import RESPONSES_PATH
from tests.support.mock_vllm import MockVllmEngine
from tests.support.stack import Stack
from tests.support.waiting import wait_until

RETENTION_S = 4


@pytest.fixture(scope="module")
def shared_stack(model, tmp_path_factory):
    options = ("--retention", f"{RETENTION_S}s")
    with MockVllmEngine(model) as engine, Stack(tmp_path_factory.mktemp("stack"), engine, options=options) as stack:
        yield stack


def test_expired_responses_are_deleted_and_free_storage(stack, create_response, engine, model):
    initial_bytes = stack.jetstream.get_total_bytes()
    with ThreadPoolExecutor(8) as pool:
        body = {"model": engine.name, "input": "Hi"}
        assert set(pool.map(lambda _: stack.http.post(RESPONSES_PATH, json=body).status_code, range(1000))) == {200}
    last_response = create_response(model.make_filler_text(1_500_000), instructions=model.make_filler_text(10_000))
    assert stack.jetstream.get_total_bytes() > initial_bytes + 1_500_000

    wait_until(lambda: stack.get_status(f"{RESPONSES_PATH}/{last_response.id}") == 404, "the response to expire")
    with pytest.raises(openai.BadRequestError) as error:
        create_response("green", after=last_response)
    assert (error.value.param, error.value.code) == ("previous_response_id", "response_not_found")
    wait_until(lambda: stack.jetstream.get_total_bytes() <= initial_bytes, "the store to shrink")


def test_active_chain_retains_history_after_first_response_expires(stack, create_response, engine, model):
    text = model.make_filler_text(1_500_000)
    idle_response = create_response("idle")
    first_response = response = create_response(text)
    deadline = time.monotonic() + 1.75 * RETENTION_S
    while time.monotonic() < deadline:
        time.sleep(0.3)
        response = create_response("again", after=response)

    assert stack.get_status(f"{RESPONSES_PATH}/{idle_response.id}") == 404
    assert stack.get_status(f"{RESPONSES_PATH}/{first_response.id}") == 404, (
        "The first response must remain only as history."
    )
    assert engine.last_request.prompt.startswith(f"<|im_start|>user\n{text}<|im_end|>")
