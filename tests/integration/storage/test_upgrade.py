"""Upgrades from the released commit, whose source is read from the git history."""

import io
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support.batches import (
    create_batch,
    get_batch_results,
    get_result_text,
    make_batch_file,
    make_request_bodies,
    poll_batch,
    wait_for_batch_end,
    wait_for_response_end,
)
from tests.support.jetstream import RESPONSES_STREAM
from tests.support.mock_vllm import MockVllmEngine
from tests.support.process import TOKENBUS_EXECUTABLE
from tests.support.script import Latch
from tests.support.stack import Stack
from tests.support.waiting import wait_until

RELEASED_COMMIT = "6e90d75"
REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def released_source(tmp_path_factory):
    result = subprocess.run(["git", "archive", RELEASED_COMMIT], cwd=REPOSITORY_ROOT, capture_output=True)
    if result.returncode:
        pytest.skip(f"the git history does not have {RELEASED_COMMIT}")
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        archive.extractall(directory)
    return directory


def create_released_stack(source_directory, directory, engine):
    """Return an unstarted stack that runs the tokenbus package in `source_directory`."""
    stack = Stack(directory, engine, env={"PYTHONPATH": str(source_directory)})
    stack.command[:1] = [str(TOKENBUS_EXECUTABLE.with_name("python")), "-P", "-m", "tokenbus"]
    return stack


def read_stored_objects(client, *, response_id, conversation_id, file_id):
    return [
        client.responses.retrieve(response_id),
        list(client.responses.input_items.list(response_id)),
        client.conversations.retrieve(conversation_id),
        list(client.conversations.items.list(conversation_id)),
        client.files.retrieve(file_id).model_dump(exclude={"expires_at"}),
        client.files.content(file_id).content,
    ]


def test_released_data_directory_opens_and_its_jobs_finish(released_source, small_model, tmp_path, enter_context):
    engine = enter_context(MockVllmEngine(small_model))
    latch = Latch()
    engine.set_response(["Before", " the", " upgrade", latch, " and after."], prompt_contains="Interrupted")
    with create_released_stack(released_source, tmp_path, engine) as released_stack:
        client = released_stack.client
        assert "task" not in client.models.retrieve(engine.name).to_dict()  # Only the current version has this field.
        first_response = client.responses.create(model=engine.name, input="red", instructions="Be brief.")
        second_response = client.responses.create(
            model=engine.name, input="green", previous_response_id=first_response.id
        )
        conversation = client.conversations.create(items=[{"role": "user", "content": "one"}], metadata={"a": "b"})
        conversation_response = client.responses.create(model=engine.name, input="two", conversation=conversation.id)
        secret_response = client.responses.create(model=engine.name, input="A released secret")
        file = client.files.create(file=("large.txt", b"x" * 1_500_000), purpose="user_data")
        object_ids = {"response_id": second_response.id, "conversation_id": conversation.id, "file_id": file.id}
        expected_objects = read_stored_objects(client, **object_ids)
        background_response = client.responses.create(model=engine.name, input="Interrupted", background=True)
        next(
            event
            for event in client.responses.retrieve(background_response.id, stream=True)
            if event.type.endswith(".delta")
        )
        bodies = make_request_bodies(70) + make_request_bodies(5, "Interrupted")
        batch = create_batch(client, make_batch_file(bodies))
        wait_until(lambda: poll_batch(client, batch).request_counts.completed == 70, "the unblocked lines to finish")
    latch.release()

    stack = enter_context(Stack(tmp_path, engine))
    client = stack.client
    assert file.expires_at and client.files.retrieve(file.id).expires_at is None
    assert client.files.retrieve(batch.input_file_id).expires_at
    assert read_stored_objects(client, **object_ids) == expected_objects
    assert wait_for_response_end(client, background_response).output_text == "Before the upgrade and after."
    texts = map(get_result_text, get_batch_results(client, wait_for_batch_end(client, batch)))
    assert list(texts) == ["Hello there."] * 70 + ["Before the upgrade and after."] * 5
    streams = stack.jetstream.get_streams()
    assert not any(streams[name].config.max_age for name in ("KV_tokenbus_batches", "OBJ_tokenbus_files"))
    client.responses.create(model=engine.name, input="blue", previous_response_id=second_response.id)
    assert all(text in engine.last_request.prompt for text in ("red", "green", "blue"))
    client.responses.create(model=engine.name, input="three", conversation=conversation.id)
    assert all(text in engine.last_request.prompt for text in ("one", "two", "three"))
    client.responses.create(model=engine.name, input="four", previous_response_id=conversation_response.id)
    assert re.findall(r"user\n(\w+)", engine.last_request.prompt) == ["one", "two", "four"]
    client.responses.delete(secret_response.id)
    block_paths = tmp_path.glob(f"data/**/{RESPONSES_STREAM}/msgs/*.blk")
    assert {b"A released secret" in path.read_bytes() for path in block_paths} == {False}


def test_two_versions_share_a_broker_without_routing_to_each_other(
    released_source, small_model, tmp_path, enter_context
):
    old_engine = enter_context(MockVllmEngine(small_model))
    new_engine = enter_context(MockVllmEngine(small_model))
    old_stack = enter_context(create_released_stack(released_source, tmp_path / "old", old_engine))
    new_stack = enter_context(Stack(tmp_path / "new", new_engine, options=("--nats", old_stack.broker_url)))
    response = old_stack.client.responses.create(model=old_engine.name, input="first")
    for stack in (new_stack, old_stack) * 3:
        response = stack.client.responses.create(model=old_engine.name, input="next", previous_response_id=response.id)
    assert (len(old_engine.requests), len(new_engine.requests)) == (4, 3)
    assert new_engine.last_request.prompt.count("next") == 5

    conversation = old_stack.client.conversations.create(items=[{"role": "user", "content": "old"}])
    new_stack.client.conversations.items.create(conversation.id, items=[{"role": "user", "content": "new"}])
    response = old_stack.http.post(f"/v1/conversations/{conversation.id}/items", json={"items": []})
    assert response.status_code == 500, "The released version must not displace a turn that it cannot see."
    assert [item.content[0].text for item in new_stack.client.conversations.items.list(conversation.id)] == [
        "new",
        "old",
    ]
