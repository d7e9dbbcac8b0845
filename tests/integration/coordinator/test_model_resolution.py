"""Several engines behind one stack: names, context lengths, sampling defaults and templates."""

import contextlib

import pytest

from tests.support.api_variants import CHAT_PATH
from tests.support.mock_vllm import MockVllmEngine
from tests.support.model import build_model
from tests.support.raw_http import assert_error_response
from tests.support.script import RepeatForever
from tests.support.stack import Stack

CONTEXT_LENGTH = 64
SAMPLING_DEFAULTS = {"temperature": 0.5, "top_p": 0.75, "repetition_penalty": 1.25}
CONTENT_ONLY_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def shared_stack(model, tmp_path_factory):
    models_directory = tmp_path_factory.mktemp("models")
    llama_model = build_model(
        models_directory / "llama", "llama3_1", eos="<|eot_id|>", bos="<|begin_of_text|>", adds_bos=True
    )
    engines = [
        MockVllmEngine(model, name="acme/small", context_length=CONTEXT_LENGTH, sampling=SAMPLING_DEFAULTS),
        MockVllmEngine(llama_model, name="/models/llama"),
        MockVllmEngine(
            build_model(models_directory / "content-only", chat_template=CONTENT_ONLY_TEMPLATE), name="content-only"
        ),
        MockVllmEngine(model, name="top-k", sampling={"top_k": 20}),
    ]
    options = ("--alias", "fast=acme/small", "--alias", "gpt-4o=/models/llama")
    with contextlib.ExitStack() as exit_stack:
        yield exit_stack.enter_context(
            Stack(models_directory, *map(exit_stack.enter_context, engines), options=options)
        )


@pytest.fixture
def llama_engine(stack):
    return stack.engines[1]


@pytest.fixture
def content_only_engine(stack):
    return stack.engines[2]


def make_text_for_prompt_length(prompt_length, model):
    """Return a user message whose rendered prompt has `prompt_length` tokens. Each digit is one token."""
    return "1" * (prompt_length - len(model.encode("<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n")))


def test_model_list_includes_models_of_all_engines(stack):
    assert stack.list_models() >= {"acme/small", "/models/llama", "content-only"}


@pytest.mark.parametrize(
    ("name", "served_name"),
    [
        ("acme/small", "acme/small"),
        ("small", "acme/small"),
        ("fast", "acme/small"),
        ("/models/llama", "/models/llama"),
        ("llama", "/models/llama"),
        ("gpt-4o", "/models/llama"),
    ],
)
def test_model_resolves_by_served_name_basename_or_alias(stack, api_variant, name, served_name):
    for engine in stack.engines:
        engine.set_response(f"I am {engine.name}")
    assert api_variant.send_prompt(stack.client, name).content == f"I am {served_name}"


@pytest.mark.parametrize("name", ["acme", "mall", "other/small"])
def test_partial_model_name_returns_404(stack, name):
    body = {"model": name, "messages": [{"role": "user", "content": "Hi"}]}
    assert_error_response(stack.http.post(CHAT_PATH, json=body), 404)


def test_engine_sampling_defaults_apply_when_request_omits_them(send_prompt, engine):
    send_prompt()
    assert {name: getattr(engine.last_request.sampling, name) for name in SAMPLING_DEFAULTS} == SAMPLING_DEFAULTS


def test_engine_default_top_k_applies_when_request_omits_it(stack):
    top_k_engine = stack.engines[3]
    assert stack.client.responses.create(model=top_k_engine.name, input="Hi").output_text == "Hello there."
    assert top_k_engine.last_request.sampling.top_k == 20


def test_request_sampling_params_override_defaults_even_when_zero(send_prompt, engine):
    send_prompt(temperature=0, top_p=1)
    sampling = engine.last_request.sampling
    assert sampling.HasField("temperature")
    expected_params = SAMPLING_DEFAULTS | {"temperature": 0, "top_p": 1}
    assert {name: getattr(sampling, name) for name in SAMPLING_DEFAULTS} == expected_params


def test_chat_sampling_params_reach_engine(client, engine):
    sampling_params = {"seed": 7, "frequency_penalty": 0.5, "presence_penalty": -0.25, "max_tokens": 9}
    client.chat.completions.create(model=engine.name, messages=[{"role": "user", "content": "Hi"}], **sampling_params)
    assert {name: getattr(engine.last_request.sampling, name) for name in sampling_params} == sampling_params


@pytest.mark.parametrize("output_limit", [None, 10 * CONTEXT_LENGTH])
def test_output_fills_context_when_limit_is_absent_or_larger(send_prompt, engine, output_limit):
    engine.set_response([RepeatForever(interval_s=0)])
    response = send_prompt(output_limit=output_limit)
    assert (response.finish_reason, response.prompt_tokens + response.completion_tokens) == ("length", CONTEXT_LENGTH)
    # Left unset, vLLM's own default limit would apply.
    assert engine.last_request.sampling.max_tokens >= response.completion_tokens


def test_prompt_is_accepted_when_one_context_token_remains(send_prompt, model):
    response = send_prompt(make_text_for_prompt_length(CONTEXT_LENGTH - 1, model))
    assert (response.prompt_tokens, response.content, response.finish_reason) == (CONTEXT_LENGTH - 1, "Hello", "length")


@pytest.mark.parametrize("prompt_length", [CONTEXT_LENGTH, 10 * CONTEXT_LENGTH])
def test_prompt_is_rejected_when_it_fills_context(stack, api_variant, engine, model, prompt_length):
    text = make_text_for_prompt_length(prompt_length, model)
    response = stack.http.post(api_variant.path, json=api_variant.build_body(engine.name, text))
    error = assert_error_response(response, 400)
    assert error["code"] == "context_length_exceeded"
    assert str(CONTEXT_LENGTH) in error["message"]


def test_prompt_has_one_bos_when_template_and_tokenizer_both_add_it(api_variant, client, llama_engine):
    bos_id = llama_engine.model.bos_id
    assert llama_engine.model.tokenizer.encode("Hello").ids[0] == bos_id
    assert api_variant.send_prompt(client, llama_engine.name, "Hello").content == "Hello there."
    assert (llama_engine.last_request.prompt_ids[0], llama_engine.last_request.prompt_ids.count(bos_id)) == (bos_id, 1)


def test_output_excludes_prompt_bytes_when_it_starts_with_continuation_byte(api_variant, client, content_only_engine):
    content_only_engine.set_response([content_only_engine.model.encode_bytes(b"\xac"), " paid"])
    assert api_variant.send_prompt(client, content_only_engine.name, "note: €").content == "\ufffd paid"
    assert content_only_engine.last_request.prompt == "note: €"


def test_response_chain_continues_on_different_model(client, create_response, llama_engine):
    first_response = create_response("first question")
    client.responses.create(model=llama_engine.name, input="second question", previous_response_id=first_response.id)
    expected_turn = "first question<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\nHello there.<|eot_id|>"
    assert expected_turn in llama_engine.last_request.prompt
