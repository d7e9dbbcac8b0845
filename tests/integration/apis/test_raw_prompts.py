"""Completions, /generate, embeddings and tokenization."""

import base64
import json
import struct

import grpc
import pytest
from openai.types import Completion, CreateEmbeddingResponse

from tests.support.api_variants import CHAT_PATH
from tests.support.messages import FIND_TOOL, USER_MESSAGES
from tests.support.mock_vllm import compute_embedding
from tests.support.raw_http import assert_error_response
from tests.support.response_parsing import parse_sse_payloads, parse_strict_json
from tests.support.script import Fail, Pause, RepeatForever
from tests.support.stack_options import SHORT_CONTEXT_LENGTH

COMPLETIONS_PATH = "/v1/completions"
EMBEDDINGS_PATH = "/v1/embeddings"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK marks Completions as deprecated.


@pytest.fixture
def complete_prompt(client, engine, stream):
    """`complete_prompt(prompt)` returns the text of each choice."""

    def get_choice_texts(prompt, **fields):
        response = client.completions.create(model=engine.name, prompt=prompt, stream=stream, **fields)
        choices = [choice for chunk in (response if stream else [response]) for choice in chunk.choices]
        indexes = sorted({choice.index for choice in choices})
        return ["".join(choice.text for choice in choices if choice.index == index) for index in indexes]

    return get_choice_texts


def test_completions_passes_prompt_and_output_through_unchanged(complete_prompt, engine, model):
    engine.set_response("\n<think>hm</think> so ")
    token_ids = model.encode("<|im_start|>Once")
    for prompt in "<|im_start|>Once", token_ids, [token_ids]:
        assert complete_prompt(prompt) == ["\n<think>hm</think> so "]
        assert engine.last_request.prompt_ids == token_ids


def test_completions_orders_choices_by_prompt(complete_prompt, engine):
    engine.set_response([Pause(0.05), "slow"], prompt_contains="first")
    engine.set_response("fast", prompt_contains="second")
    assert complete_prompt(["first", "second"], n=2) == ["slow", "slow", "fast", "fast"]


def test_completions_omits_prompt_bytes_when_prompt_ends_mid_character(complete_prompt, engine, model):
    engine.set_response([model.encode_bytes(b"\xac"), " paid"])
    assert complete_prompt(model.encode("note: ") + model.encode_bytes(b"\xe2\x82")) == ["\ufffd paid"]


def test_completions_returns_sdk_type_with_logprobs(post):
    (choice,) = parse_strict_json(Completion, post(COMPLETIONS_PATH, prompt="Hi", logprobs=2)).choices
    tokens = choice.logprobs.tokens
    offsets = choice.logprobs.text_offset
    assert "".join(tokens) == choice.text == "Hello there."
    assert all(choice.text.startswith(token, offset) for token, offset in zip(tokens, offsets, strict=True))
    chunks = [
        json.loads(data) for data in parse_sse_payloads(post(COMPLETIONS_PATH, prompt="Hi", logprobs=2, stream=True))
    ]
    assert [offset for chunk in chunks[:-1] for offset in chunk["choices"][0]["logprobs"]["text_offset"]] == offsets


@pytest.mark.parametrize(
    "prompt",
    ["", [], [[]], ["a", 1], ["a", ""], [-1], ["a", "word " * SHORT_CONTEXT_LENGTH]],
    ids=["empty-text", "empty-list", "empty-ids", "mixed-types", "one-empty", "negative-id", "one-too-long"],
)
def test_completions_rejects_request_when_any_prompt_is_invalid(post, stream, prompt):
    assert_error_response(post(COMPLETIONS_PATH, model="short", prompt=prompt, stream=stream), 400)


def test_completions_ends_stream_and_aborts_other_prompts_when_one_fails(post, engine):
    engine.set_response([RepeatForever()])
    engine.set_response(["Hi", Pause(0.2), Fail(grpc.StatusCode.INVALID_ARGUMENT)], prompt_contains="bad")
    last_payload = parse_sse_payloads(post(COMPLETIONS_PATH, prompt=["good", "bad"], stream=True))[-1]
    assert json.loads(last_payload)["error"]["code"] == "engine_refused"
    engine.wait_until_idle()


def test_generate_responds_in_sglang_format(post, engine, model):
    sampling_params = {"max_new_tokens": 2, "temperature": 0.5}
    response = post("/generate", text="Hi", sampling_params=sampling_params, return_logprob=True).json()
    token_ids = engine.last_request.output_ids
    meta_info = response["meta_info"]
    assert response["text"] == model.decode(token_ids)
    assert response["output_ids"] == token_ids
    assert engine.last_request.sampling.temperature == 0.5
    assert meta_info["finish_reason"] == {"type": "length", "length": 2}
    assert [token for _, token, _ in meta_info["output_token_logprobs"]] == token_ids


def test_generate_returns_list_for_batched_input(post):
    assert post("/generate", input_ids=[70, 71]).json()["text"] == "Hello there."
    for fields, prompt_count in ({"text": ["a"]}, 1), ({"input_ids": [[70], [71]]}, 2):
        assert [entry["text"] for entry in post("/generate", **fields).json()] == ["Hello there."] * prompt_count


def test_generate_streams_cumulative_text(post):
    texts = [json.loads(data)["text"] for data in parse_sse_payloads(post("/generate", text="Hi", stream=True))]
    assert texts[-1] == "Hello there."
    assert all(texts[-1].startswith(text) for text in texts)


def test_embeddings_returns_engine_vectors_as_floats_or_base64(post, client, engine, model):
    texts = ["one", "and two"]
    vectors = [compute_embedding(model.encode(text)) for text in texts]
    response = parse_strict_json(CreateEmbeddingResponse, post(EMBEDDINGS_PATH, input=texts))
    assert [(entry.index, entry.embedding) for entry in response.data] == list(enumerate(vectors))
    assert response.usage.prompt_tokens == sum(len(model.encode(text)) for text in texts)
    (base64_entry,) = post(EMBEDDINGS_PATH, input=model.encode("one"), encoding_format="base64").json()["data"]
    assert list(struct.unpack("<4f", base64.b64decode(base64_entry["embedding"]))) == vectors[0]
    assert client.embeddings.create(model=engine.name, input="one").data[0].embedding == vectors[0]


def test_embeddings_accepts_input_up_to_context_length(post):
    assert post(EMBEDDINGS_PATH, model="short", input=[70] * SHORT_CONTEXT_LENGTH).status_code == 200
    error = assert_error_response(post(EMBEDDINGS_PATH, model="short", input=[70] * (SHORT_CONTEXT_LENGTH + 1)), 400)
    assert f"maximum context length is {SHORT_CONTEXT_LENGTH} tokens" in error["message"]


@pytest.mark.parametrize("text", ["", "<|im_start|>Łódź 🦉\n"])
def test_tokenize_and_detokenize_round_trip(post, engine, model, text):
    token_ids = model.encode(text)
    assert post("/tokenize", prompt=text).json() == {
        "tokens": token_ids,
        "count": len(token_ids),
        "max_model_len": engine.context_length,
    }
    assert post("/detokenize", tokens=token_ids).json() == {"prompt": text}


def test_tokenize_returns_chat_prompt_ids_for_messages(post, engine):
    post(CHAT_PATH, messages=USER_MESSAGES, tools=[FIND_TOOL])
    response = post("/tokenize", messages=USER_MESSAGES, tools=[FIND_TOOL])
    assert response.json()["tokens"] == engine.last_request.prompt_ids


def test_detokenize_rejects_id_outside_vocabulary(post):
    assert_error_response(post("/detokenize", tokens=[70, 1_000_000]), 400)
