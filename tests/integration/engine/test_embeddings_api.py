"""A real BERT model on the embedded engine, through the embeddings API."""

import openai
import pytest

from tests.support.stack import Stack
from tests.support.transformers_outputs import TRANSFORMERS_OUTPUTS

pytestmark = [pytest.mark.embedded_engine, pytest.mark.timeout(900)]  # The first run downloads the model.

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory):
    options = ("--model", EMBEDDING_MODEL, "--precision", "float32")
    with Stack(tmp_path_factory.mktemp("stack"), options=options) as stack:
        yield stack


def test_embeddings_match_transformers(client):
    """The second text is longer than the truncation length of 128 in the model's tokenizer.json."""
    cases = TRANSFORMERS_OUTPUTS["minilm"]
    response = client.embeddings.create(model=EMBEDDING_MODEL, input=[case["text"] for case in cases])
    assert response.usage.prompt_tokens == sum(case["token_count"] for case in cases)
    for entry, case in zip(response.data, cases, strict=True):
        assert entry.embedding == pytest.approx(case["embedding"], abs=1e-4)


def test_embeddings_reject_input_longer_than_max_seq_length(client):
    assert client.embeddings.create(model=EMBEDDING_MODEL, input="word " * 254).usage.prompt_tokens == 256
    with pytest.raises(openai.BadRequestError) as error:
        client.embeddings.create(model=EMBEDDING_MODEL, input="word " * 255)
    assert error.value.code == "context_length_exceeded"


def test_generation_error_names_embeddings_route_for_embedding_model(client, api_variant):
    assert client.models.retrieve(EMBEDDING_MODEL).task == "embed"
    with pytest.raises(openai.BadRequestError, match=r"is an embedding model\. Use /v1/embeddings"):
        api_variant.send_prompt(client, EMBEDDING_MODEL)
