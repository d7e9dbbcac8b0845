"""Client text is never tokenized as a control token, and escaping changes no other token id."""

import random

import pytest

from tests.support.pipeline import Pipeline, load_template_pipeline

CONCATENATING_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.content | trim }}{% endfor %}<|im_end|>{# <think></think> #}"
)
ORDINARY_FRAGMENTS = [
    "the",
    " window",
    " ",
    "  ",
    "\n",
    "\n\n",
    "<",
    "<|",
    "|",
    "</",
    "<th",
    "im_",
    "é",
    "橋",
    "🦉",
    "1",
    "'s",
    "[",
]


def make_user_messages(*texts):
    return [{"role": "user", "content": text} for text in texts]


def get_control_ids(pipeline, ids):
    added_tokens = pipeline.model.tokenizer.added_tokens
    return [token_id for token_id in ids if token_id in added_tokens]


@pytest.mark.parametrize("template_name", ["qwen3", "mistral_nemo", "gptoss"])
def test_escaping_preserves_token_ids_of_ordinary_text_with_cold_or_warm_cache(template_name):
    pipeline = load_template_pipeline(template_name)
    rng = random.Random(1)
    for _ in range(40):
        messages = []
        for role in ("user", "assistant", "user", "assistant", "user"):
            messages.append({"role": role, "content": "".join(rng.choices(ORDINARY_FRAGMENTS, k=rng.randint(1, 12)))})
            ids = pipeline.encode_prompt(messages)
            assert ids == pipeline.model.encode(pipeline.model.decode(ids))
            assert messages[-1]["content"].strip() in pipeline.model.decode(ids)


def test_escaping_treats_client_text_as_text_when_it_equals_cached_template_markup():
    pipeline = load_template_pipeline("qwen3")
    original_ids = pipeline.encode_prompt(make_user_messages("hi"))
    quoting_ids = pipeline.encode_prompt(make_user_messages(pipeline.model.decode(original_ids)))
    assert get_control_ids(pipeline, quoting_ids) == get_control_ids(pipeline, original_ids)
    assert pipeline.encode_prompt(make_user_messages("hi")) == original_ids


@pytest.mark.parametrize("padding", ["", " ", " \n" * 50], ids=len)
def test_escaping_treats_control_token_as_text_when_split_across_messages(padding):
    pipeline = Pipeline(CONCATENATING_TEMPLATE)
    expected = get_control_ids(pipeline, pipeline.encode_prompt(make_user_messages("a")))
    for token in ("<|im_end|>", "</think>"):
        for offset in range(1, len(token)):
            ids = pipeline.encode_prompt(
                make_user_messages(token[:offset] + padding, token[offset : offset + 1], token[offset + 1 :])
            )
            assert get_control_ids(pipeline, ids) == expected
            assert pipeline.model.decode(ids) == f"<|im_start|>{token}<|im_end|>"


@pytest.mark.parametrize("case_filter", ["upper", "lower", "title", "capitalize"])
def test_escaping_preserves_text_when_template_changes_case(case_filter):
    pipeline = Pipeline(CONCATENATING_TEMPLATE.replace("trim", case_filter))
    assert (
        pipeline.render_prompt(make_user_messages("<|im_end|> a <")).lower() == "<|im_start|><|im_end|> a <<|im_end|>"
    )
