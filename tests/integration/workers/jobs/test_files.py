"""The Files API."""

import base64
import random
from secrets import token_hex

import openai
import pytest

from tests.support.batches import count_queued_jobs, create_batch, make_batch_file, wait_for_batch_end
from tests.support.waiting import wait_until

ONE_PIXEL_PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


@pytest.mark.parametrize("size", [0, 3_000_000])
def test_file_round_trips_until_deleted(stack, client, size):
    content = random.randbytes(size)
    initial_bytes = stack.jetstream.get_total_bytes()
    file = client.files.create(file=("résumé.bin", content), purpose="user_data")
    assert (file.filename, file.bytes, file.purpose) == ("résumé.bin", size, "user_data")
    assert client.files.retrieve(file.id) == file
    assert client.files.content(file.id).content == content
    assert client.files.delete(file.id).deleted
    for file_operation in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError):
            file_operation(file.id)
    assert stack.jetstream.get_total_bytes() < initial_bytes + 100_000


def test_file_list_filters_by_purpose_and_paginates(client):
    file_ids = [client.files.create(file=b"x", purpose="assistants").id for _ in range(5)]
    assert [file.id for file in client.files.list(purpose="assistants", limit=2, order="asc")] == file_ids
    assert [file.id for file in client.files.list(purpose="assistants", limit=2)] == file_ids[::-1]


def test_file_is_deleted_after_expiry(stack, client):
    file = client.files.create(file=b"x", purpose="batch", expires_after={"anchor": "created_at", "seconds": 1})
    wait_until(lambda: stack.get_status(f"/v1/files/{file.id}") == 404, "the file to expire")
    assert file.id not in [listed_file.id for listed_file in client.files.list()]


def test_upload_returns_413_when_file_exceeds_limit(client):
    with pytest.raises(openai.APIStatusError) as error:
        client.files.create(file=bytes(4 * 2**20 + 1), purpose="batch")
    assert error.value.status_code == 413


def test_file_id_is_accepted_as_document_and_image_input(client, create_response, engine):
    text_file = client.files.create(file=("notes.txt", b"Text of the uploaded document."), purpose="user_data")
    image_file = client.files.create(file=("dot.png", ONE_PIXEL_PNG), purpose="vision")
    parts = [{"type": "input_file", "file_id": text_file.id}, {"type": "input_image", "file_id": image_file.id}]
    create_response([{"role": "user", "content": parts}])
    assert "the uploaded document" in engine.last_request.prompt
    assert engine.last_request.images == [f"data:image/png;base64,{base64.b64encode(ONE_PIXEL_PNG).decode()}"]


def test_only_batch_file_expires_by_default(stack, client):
    assert client.files.create(file=b"x", purpose="user_data").expires_at is None
    assert stack.anthropic.files.upload(file=("a.txt", b"x")).expires_at is None
    batch_file = client.files.create(file=b"x", purpose="batch")
    assert batch_file.expires_at == batch_file.created_at + 30 * 86400
    for days in (30, 90):
        file = stack.anthropic.files.upload(file=("a.txt", b"x"), expires_in_seconds=days * 86400)
        assert (file.expires_at - file.created_at).days == days


def test_batch_runs_when_input_file_is_deleted_at_once_and_leaves_no_input_on_disk(stack, client):
    text = token_hex(16)
    jobs_process = stack.find_process("jobs")
    jobs_process.suspend()
    try:
        batch = create_batch(client, make_batch_file([{"model": "scripted", "input": text, "store": False}]))
        client.files.delete(batch.input_file_id)
    finally:
        jobs_process.resume()
    assert wait_for_batch_end(client, batch).request_counts.completed == 1
    wait_until(lambda: not count_queued_jobs(stack), "the queue to be empty")
    assert not any(text.encode() in path.read_bytes() for path in stack.data_dir.rglob("*.blk"))
