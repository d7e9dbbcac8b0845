"""A list route applies each query parameter that filters or paginates, or rejects it by name."""

import anthropic
import pytest

from tokenbus.ingress.pagination import paginate_in_either_direction

FILE_ID = "file-" + "0" * 32


@pytest.mark.parametrize("is_beta", [False, True])
def test_anthropic_file_list_filters_by_ids_and_follows_next_page(stack, is_beta):
    files = stack.anthropic.beta.files if is_beta else stack.anthropic.files
    file_ids = [files.upload(file=("a.txt", b"x")).id for _ in range(5)]
    assert [file.id for file in files.list(limit=2)][:5] == file_ids[::-1]
    for file in files.list(ids=[file_ids[1], file_ids[1], FILE_ID, "*"]):
        files.delete(file.id)
    assert [file.id for file in files.list(ids=file_ids)] == [file_ids[index] for index in (4, 3, 2, 0)]


def test_file_list_rejects_scope_id(stack):
    with pytest.raises(anthropic.BadRequestError, match="scope_id"):
        stack.anthropic.beta.files.list(scope_id="session_1")


@pytest.mark.parametrize(
    ("url", "param"),
    [
        ("/v1/files?filename=a", "filename"),
        ("/v1/files?purpose=batch&purpose=vision", "purpose"),
        ("/v1/files?page=2", "page"),
        (f"/v1/files?ids[]={FILE_ID}&limit=1", "limit"),
        (f"/v1/files?after={FILE_ID}&before_id={FILE_ID}", "before_id"),
        ("/v1/batches?status=failed", "status"),
        ("/v1/batches?after=latest", "after"),
        ("/v1/messages/batches?order=asc", "order"),
        ("/v1/models?after_id=unknown", "unknown"),
        ("/v1/models?owned_by=me", "owned_by"),
        ("/v1/responses/resp_1/input_items?before=msg_1", "before"),
        ("/v1/conversations/conv_1/items?role=user", "role"),
    ],
)
def test_list_rejects_parameter_that_it_cannot_apply(stack, url, param):
    response = stack.http.get(url)
    assert response.status_code == 400
    assert param in response.json()["error"]["message"]


def test_model_list_filters_by_lifecycle(stack, engine):
    models = stack.anthropic.beta.models
    assert [model.id for model in models.list(lifecycle=["active", "retired"], limit=1)] == [engine.name]
    assert not list(models.list(lifecycle=["retired"]))
    assert not list(models.list(after_id=engine.name))


@pytest.mark.parametrize(
    ("after_id", "before_id", "expected_ids", "has_more"),
    [(None, None, "ab", True), ("b", None, "cd", False), (None, "d", "bc", True), (None, "b", "a", False)],
)
def test_page_follows_after_id_or_precedes_before_id(after_id, before_id, expected_ids, has_more):
    entries = [{"id": entry_id} for entry_id in "abcd"]
    page = paginate_in_either_direction(entries, limit=2, after_id=after_id, before_id=before_id)
    assert ([entry["id"] for entry in page["data"]], page["has_more"]) == (list(expected_ids), has_more)
