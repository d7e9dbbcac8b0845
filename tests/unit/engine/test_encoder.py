"""The BERT encoder. Expected values are those of transformers 5.19 in float32."""

import json

import pytest

from tests.support.checkpoints import write_encoder_checkpoint
from tokenbus.engine.checkpoint import resolve_model_directory
from tokenbus.engine.config import read_config
from tokenbus.engine.encoder import EncoderModel
from tokenbus.engine.model_files import ModelError

PROMPT = list(range(20))
NORMALIZED_MEAN = [-0.008337, 0.063938, 0.063634, 0.012045]
NORMALIZED_CLS = [-0.024867, 0.077642, 0.095085, -0.033138]


def load_model(directory, precision="float32"):
    return EncoderModel(resolve_model_directory(str(directory)), read_config(directory), precision)


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ({}, NORMALIZED_MEAN),
        ({"modules": ["Transformer", "Pooling"]}, [-0.065853, 0.505011, 0.502613, 0.095138]),
        ({"pooling": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}}, NORMALIZED_CLS),
        ({"pooling": {"pooling_mode": "cls"}}, NORMALIZED_CLS),
    ],
)
def test_pooling_variant_matches_transformers(tmp_path, variant, expected):
    model = load_model(write_encoder_checkpoint(tmp_path, **variant))
    assert model.compute_embedding(PROMPT)[:4] == pytest.approx(expected, abs=1e-5)


def test_int8_embedding_is_close_to_float32(tmp_path):
    write_encoder_checkpoint(tmp_path)
    # The dot product of normalized embeddings is their cosine similarity.
    assert (
        load_model(tmp_path, "int8").compute_embedding(PROMPT) @ load_model(tmp_path).compute_embedding(PROMPT) > 0.999
    )


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"architectures": ["BertForSequenceClassification"]}, "BertForSequenceClassification.*--backend"),
        ({"modules": ["Transformer", "Pooling", "Dense"]}, "Dense"),
        ({"pooling": {"pooling_mode_max_tokens": True}}, "max_tokens"),
        ({"pooling": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}}, r"cls_token\+mean_tokens"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"hidden_act": "relu"}, "relu"),
    ],
)
def test_unsupported_encoder_is_rejected_with_its_cause(tmp_path, variant, message):
    with pytest.raises(ModelError, match=message):
        load_model(write_encoder_checkpoint(tmp_path, **variant))


def test_encoder_without_pooling_files_is_rejected(tmp_path):
    (write_encoder_checkpoint(tmp_path) / "modules.json").unlink()
    with pytest.raises(ModelError, match=r"no modules\.json"):
        load_model(tmp_path)


def test_do_lower_case_requires_a_lowercasing_tokenizer(tmp_path):
    (write_encoder_checkpoint(tmp_path) / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    with pytest.raises(ModelError, match="do_lower_case"):
        load_model(tmp_path)
    (tmp_path / "tokenizer.json").write_text(json.dumps({"normalizer": {"lowercase": True}}))
    assert load_model(tmp_path).compute_embedding(PROMPT)[:4] == pytest.approx(NORMALIZED_MEAN, abs=1e-5)
