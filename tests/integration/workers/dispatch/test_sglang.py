"""An SGLang backend, detected from its address, in cumulative and incremental streaming modes."""

import json

import openai
import pytest
from google.protobuf.json_format import MessageToDict

from tests.support.api_variants import STREAMING_VARIANTS
from tests.support.mock_sglang import CACHED_TOKENS, MockSglangEngine, get_prompt_ids
from tests.support.stack import Stack
from tests.support.waiting import wait_until
from tokenbus.protos import sglang_pb2 as pb

STREAMING_CHAT_VARIANT = STREAMING_VARIANTS[0]


@pytest.fixture(scope="module", params=[False, True], ids=["cumulative", "incremental"])
def shared_stack(request, model, tmp_path_factory):
    with (
        MockSglangEngine(model, incremental=request.param) as engine,
        Stack(tmp_path_factory.mktemp("stack"), engine) as stack,
    ):
        yield stack


@pytest.fixture
def create_chat_completion(client, engine):
    def create_completion(content="Hi", **fields):
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(model=engine.name, messages=messages, extra_body=fields)

    return create_completion


def make_error_item(code, message):
    return pb.GenerateStreamItem(error={"error": {"code": code, "message": message}})


def make_abort_item(**fields):
    return pb.GenerateStreamItem(frame={"meta_info": {"finish_reason": {"abort": fields}}})


def test_response_has_each_token_once_and_usage_includes_eos(send_prompt, engine, model):
    engine.text = "One, two. " * 40  # More than the engine's default limit.
    response = send_prompt("Hi")
    prompt_ids = get_prompt_ids(engine.requests[-1])
    assert "<|im_start|>user\nHi<|im_end|>" in model.decode(prompt_ids)
    assert (response.content.strip(), response.finish_reason) == (engine.text.strip(), "stop")
    assert (response.prompt_tokens, response.cached_tokens) == (len(prompt_ids), CACHED_TOKENS)
    assert response.completion_tokens == len(model.encode(engine.text)) + 1


def test_response_is_truncated_at_output_limit(send_prompt):
    response = send_prompt("Hi", output_limit=2)
    assert (response.content, response.finish_reason, response.completion_tokens) == ("Hello there", "length", 2)


def test_sampling_params_are_forwarded_to_engine(create_chat_completion, engine):
    same_name_params = {
        "temperature": 0,
        "top_p": 0.5,
        "min_p": 0.25,
        "frequency_penalty": 0.5,
        "presence_penalty": -0.5,
    }
    same_name_params |= {"repetition_penalty": 1.5, "ignore_eos": True, "logit_bias": {"7": -2}}
    create_chat_completion(**same_name_params, max_tokens=9, min_tokens=2, top_k=5, seed=11, stop_token_ids=[99])
    # Protobuf JSON encodes 64-bit integers as strings.
    assert MessageToDict(engine.sampling, preserving_proto_field_name=True) == same_name_params | {
        "max_new_tokens": "9",
        "min_new_tokens": "2",
        "top_k": "5",
        "sampling_seed": "11",
        "stop_token_ids": {"items": ["99"]},
        "n": "1",
        "no_stop_trim": True,
    }


def test_zero_top_p_and_top_k_are_mapped_to_engine_ranges(create_chat_completion, engine):
    create_chat_completion(top_p=0, top_k=0)
    assert 0 < engine.sampling.top_p < 1e-6
    assert (engine.sampling.top_k, engine.sampling.temperature) == (-1, 0.5)
    assert not engine.sampling.HasField("min_p")


def test_required_tool_choice_sends_structural_tag(create_chat_completion, engine):
    engine.text = '<tool_call>\n{"name": "wave", "arguments": {}}\n</tool_call>'
    completion = create_chat_completion(
        tools=[{"type": "function", "function": {"name": "wave"}}], tool_choice="required"
    )
    assert completion.choices[0].message.tool_calls[0].function.name == "wave"
    assert json.loads(engine.sampling.structural_tag)["type"] == "structural_tag"


@pytest.mark.parametrize("top_logprobs_count", [0, 2])
def test_logprobs_align_with_tokens(client, engine, model, top_logprobs_count):
    chunks = STREAMING_CHAT_VARIANT.send_request(client, engine.name, logprobs=True, top_logprobs=top_logprobs_count)
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.logprobs]
    entries = [entry for choice in choices for entry in choice.logprobs.content]
    assert "".join(entry.token for entry in entries) == engine.text
    for position, entry in enumerate(entries):
        assert entry.logprob == -position
        assert [alternative.logprob for alternative in entry.top_logprobs] == [
            -position - rank for rank in range(top_logprobs_count)
        ]


@pytest.mark.parametrize(
    "error_item",
    [make_error_item(500, "broken"), make_error_item(503, "queue is full"), make_abort_item(message="aborted")],
)
def test_stream_resumes_after_retryable_engine_error(client, engine, error_item):
    engine.injected_errors = [(2, error_item)]  # The error follows two output tokens.
    assert STREAMING_CHAT_VARIANT.send_prompt(client, engine.name).content == engine.text
    original_prompt_ids, resumed_prompt_ids = map(get_prompt_ids, engine.requests)
    assert len(resumed_prompt_ids) == len(original_prompt_ids) + 2


@pytest.mark.parametrize(
    "error_item", [make_error_item(400, "bad grammar"), make_abort_item(status_code=400, message="bad grammar")]
)
def test_engine_400_in_stream_is_returned_without_retry(create_chat_completion, engine, error_item):
    engine.injected_errors = [(0, error_item)]
    with pytest.raises(openai.BadRequestError, match="bad grammar"):
        create_chat_completion()
    assert len(engine.requests) == 1


def test_unsupported_features_are_rejected_by_name(create_chat_completion, client, engine):
    with pytest.raises(openai.BadRequestError, match="repetition_penalty"):
        create_chat_completion(repetition_penalty=2.5)
    with pytest.raises(openai.BadRequestError, match="image"):
        create_chat_completion([{"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}])
    with pytest.raises(openai.BadRequestError, match="no embeddings"):
        client.embeddings.create(model=engine.name, input="Hi")


def test_client_disconnect_aborts_engine_request(client, engine):
    engine.text = "more " * 3000
    engine.pause_s = 0.02
    with STREAMING_CHAT_VARIANT.send_request(client, engine.name) as stream:
        next(stream)
        assert engine.running_count
    wait_until(lambda: not engine.running_count, "the engine request to be aborted", timeout_s=10)


def test_readiness_reports_engine_warmup(stack, engine):
    engine.is_warming_up = True
    wait_until(
        lambda: "not serving yet" in stack.http.get("/health/ready").text, "the engine to be reported as not ready"
    )
