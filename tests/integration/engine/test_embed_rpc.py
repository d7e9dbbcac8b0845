"""The embedded engine's gRPC methods with a BERT model."""

import grpc
import pytest
from smg_grpc_proto import vllm_engine_pb2 as vllm

from tests.support.checkpoints import VOCAB_SIZE, write_encoder_checkpoint
from tests.support.embedded_engine import run_engine

PROMPT_IDS = list(range(20))
# The normalized mean pooling that transformers 5.19 computes in float32.
EXPECTED_EMBEDDING_PREFIX = [-0.008337, 0.063938, 0.063634, 0.012045]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    directory = write_encoder_checkpoint(tmp_path_factory.mktemp("bert"))
    (directory / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    with run_engine(directory) as client:
        yield client


def embed_tokens(engine, token_ids):
    return engine.Embed(vllm.EmbedRequest(tokenized=vllm.TokenizedInput(input_ids=token_ids)))


def test_embed_accepts_prompt_of_max_seq_length(engine):
    model_info = engine.GetModelInfo(vllm.GetModelInfoRequest())
    assert (model_info.is_generation, model_info.max_context_length) == (False, len(PROMPT_IDS))
    response = embed_tokens(engine, PROMPT_IDS)
    assert response.prompt_tokens == len(PROMPT_IDS)
    assert response.embedding[:4] == pytest.approx(EXPECTED_EMBEDDING_PREFIX, abs=1e-5)


@pytest.mark.parametrize(
    ("token_ids", "message"), [([], "empty"), ([*PROMPT_IDS, 1], "maximum model length"), ([VOCAB_SIZE], "vocabulary")]
)
def test_embed_rejects_invalid_prompt(engine, token_ids, message):
    with pytest.raises(grpc.RpcError, match=message) as error:
        embed_tokens(engine, token_ids)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_generate_is_rejected_for_embedding_model(engine):
    with pytest.raises(grpc.RpcError, match="is an embedding model"):
        engine.complete(PROMPT_IDS)
