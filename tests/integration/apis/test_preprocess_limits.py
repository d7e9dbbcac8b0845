"""Preprocess rejects what an engine cannot take, prepares a shared prompt once, and recovers from overflows."""

import json

import pytest

from tests.support.api_variants import CHAT_PATH, RESPONSES_PATH
from tests.support.attachments import encode_base64, make_data_url, make_pdf, make_png
from tests.support.messages import FIND_TOOL, USER_MESSAGES
from tests.support.stack_options import SHORT_CONTEXT_LENGTH
from tokenbus.apis.responses.codex_overflow import OVERFLOW_NOTICE

COMPLETIONS_PATH = "/v1/completions"
LONG_TEXT = "1" * SHORT_CONTEXT_LENGTH * 2


def get_error_param(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["param"]


def make_file_messages(**file_fields):
    return [{"role": "user", "content": [{"type": "file", "file": file_fields}]}]


def test_logit_bias_limit_includes_added_entries(post, engine, model):
    token_ids = [token_id for token_id in range(1026) if token_id != model.get_token_id("<tool_call>")]
    fields = {"messages": USER_MESSAGES, "logit_bias": dict.fromkeys(token_ids[:1024], 1)}
    assert post(CHAT_PATH, **fields).status_code == 200
    assert post(CHAT_PATH, **fields | {"logit_bias": dict.fromkeys(token_ids, 1)}).status_code == 400
    post(CHAT_PATH, **fields, tools=[FIND_TOOL], tool_choice="none")
    assert all(len(request.sampling.logit_bias) <= 1024 for request in engine.requests)


def test_stop_id_limit_applies_with_min_tokens(post, engine):
    fields = {"messages": USER_MESSAGES, "stop_token_ids": list(range(128))}
    assert get_error_param(post(CHAT_PATH, min_tokens=1, **fields)) == "stop_token_ids"
    assert not engine.requests
    assert post(CHAT_PATH, **fields).status_code == 200


def test_token_id_outside_vocabulary_is_rejected(post, engine, model):
    size = model.tokenizer.get_vocab_size()
    assert get_error_param(post(COMPLETIONS_PATH, prompt=[size])) == "prompt"
    assert get_error_param(post(COMPLETIONS_PATH, prompt="Hi", logit_bias={size: 1})) == "logit_bias"
    assert get_error_param(post(COMPLETIONS_PATH, prompt="Hi", stop_token_ids=[size])) == "stop_token_ids"
    assert not engine.requests
    assert post(COMPLETIONS_PATH, prompt=[size - 1]).status_code == 200


def test_overlong_prompt_is_named_by_index(post):
    assert get_error_param(post(COMPLETIONS_PATH, model="short", prompt=["a", "b", LONG_TEXT], n=2)) == "prompt[2]"


def test_choices_with_large_image_are_rejected_before_dispatch(post, client, engines):
    image = client.files.create(file=("a.png", make_png((0, 0, 0)).ljust(500_000)), purpose="vision")
    fields = {"model": "vision", "messages": make_file_messages(file_id=image.id)}
    assert get_error_param(post(CHAT_PATH, n=128, **fields), status=413) == "n"
    assert not engines["vision"].requests
    assert len(post(CHAT_PATH, n=3, **fields).json()["choices"]) == 3


def test_model_is_told_which_pdf_graphics_were_omitted(post, engine):
    inline_image = "BI /W 1 /H 1 /BPC 8 /CS /G ID x EI "
    lines = "".join(f"0 {offset} m 9 9 l S " for offset in range(10))
    data = encode_base64(make_pdf("Chart", graphics=inline_image + lines))
    post(CHAT_PATH, messages=make_file_messages(file_data=data))
    assert "Chart\n[Omitted from page 1: 1 image and vector graphics" in engine.last_request.prompt


def test_token_count_includes_image_estimate(post):
    def count_tokens(side_pixels):
        image = {"type": "input_image", "image_url": make_data_url(make_png((0, 0, 0), side_pixels))}
        response = post(f"{RESPONSES_PATH}/input_tokens", model="vision", input=[{"role": "user", "content": [image]}])
        return response.json()["input_tokens"]

    assert count_tokens(280) - count_tokens(28) == 99


@pytest.mark.parametrize(
    ("request_kind", "last_answer", "is_notice_expected"),
    [("turn", "Yes.", True), ("compaction", "Yes.", False), ("turn", OVERFLOW_NOTICE, False), ("turn", None, False)],
)
def test_codex_overflow_requests_compaction_when_it_can_help(post, request_kind, last_answer, is_notice_expected):
    answers = [{"role": "assistant", "content": last_answer}] if last_answer else []
    response = post(
        RESPONSES_PATH,
        model="short",
        input=[*USER_MESSAGES, *answers, {"role": "user", "content": LONG_TEXT}],
        stream=True,
        client_metadata={"x-codex-turn-metadata": json.dumps({"request_kind": request_kind})},
    )
    if not is_notice_expected:
        assert response.json()["error"]["code"] == "context_length_exceeded"
        return
    body = json.loads(response.text.split("data: ")[-2])["response"]
    assert (body["status"], body["end_turn"]) == ("completed", False)
    assert body["usage"]["total_tokens"] == SHORT_CONTEXT_LENGTH
    assert body["output"][0]["content"][0]["text"] == OVERFLOW_NOTICE
