"""The embedded engine's gRPC protocol."""

import hashlib
import io
import json
import math
import zipfile

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated import common_pb2

from tests.support.checkpoints import CONTEXT_LENGTH, EOS_ID, VOCAB_SIZE, write_decoder_checkpoint
from tests.support.embedded_engine import get_startup_error, run_engine
from tokenbus.protos import vllm_pb2 as pb
from tokenbus.protos.vllm_service import SERVICE

PROMPT_IDS = [5, 6, 7]
END_OF_TURN_ID = 3
KV_BLOCK_SIZE = 16
FORCING_BIAS = 100  # A logit bias large enough that the token is always sampled.
FORCED_TOKEN_ID = 9
UNLIMITED_OUTPUT_PARAMS = {"max_tokens": None, "ignore_eos": True}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    model_directory = write_decoder_checkpoint(tmp_path_factory.mktemp("llama"))
    generation_config = {"eos_token_id": [EOS_ID, END_OF_TURN_ID], "temperature": 0.6, "top_p": 0.9, "do_sample": True}
    (model_directory / "generation_config.json").write_text(json.dumps(generation_config))
    (model_directory / "chat_template.jinja").write_text("{{ messages }}")
    # Incompressible, so that the archive takes several chunks.
    (model_directory / "tokenizer.json").write_bytes(hashlib.shake_128().digest(2_500_000))
    return model_directory


@pytest.fixture(scope="module")
def engine(model_directory):
    with run_engine(model_directory) as client:
        yield client


def abort_requests(engine, *request_ids):
    engine.Abort(vllm.AbortRequest(request_ids=request_ids))


def test_get_model_info_matches_checkpoint(engine, model_directory):
    model_info = engine.GetModelInfo(vllm.GetModelInfoRequest())
    assert (model_info.served_model_name, model_info.max_context_length, model_info.vocab_size) == (
        str(model_directory),
        CONTEXT_LENGTH,
        VOCAB_SIZE,
    )
    assert model_info.eos_token_ids == [EOS_ID, END_OF_TURN_ID]
    assert json.loads(model_info.default_sampling_params_json) == {"temperature": 0.6, "top_p": 0.9}


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health_check_reports_serving(engine, service):
    response = health_pb2_grpc.HealthStub(engine.channel).Check(health_pb2.HealthCheckRequest(service=service))
    assert response.status == response.SERVING


def test_get_tokenizer_streams_zip_with_digest_in_last_chunk(engine, model_directory):
    chunks = list(engine.GetTokenizer(common_pb2.GetTokenizerRequest()))
    archive = b"".join(chunk.data for chunk in chunks)
    assert [chunk.sha256 for chunk in chunks] == ["", "", hashlib.sha256(archive).hexdigest()]
    zip_file = zipfile.ZipFile(io.BytesIO(archive))
    assert {name: zip_file.read(name) for name in zip_file.namelist()} == {
        path.name: path.read_bytes() for path in model_directory.iterdir() if path.suffix != ".safetensors"
    }


def test_generate_streams_deltas_and_repeats_last_token_in_complete(engine):
    completion = engine.complete(PROMPT_IDS)
    assert (completion.finish_reason, completion.prompt_tokens, completion.completion_tokens) == ("length", 3, 8)
    assert not completion.HasField("output_logprobs")
    *chunks, last_response = engine.start_generation(PROMPT_IDS)
    assert [response.chunk for response in chunks] == [
        vllm.GenerateStreamChunk(token_ids=[token], prompt_tokens=3, completion_tokens=1)
        for token in completion.output_ids
    ]
    assert last_response.complete == vllm.GenerateComplete(
        output_ids=completion.output_ids[-1:], finish_reason="length", prompt_tokens=3, completion_tokens=1
    )


@pytest.mark.parametrize("eos_id", [EOS_ID, END_OF_TURN_ID])
def test_generate_includes_eos_token_in_output(engine, eos_id):
    response = engine.complete(PROMPT_IDS, logit_bias={eos_id: FORCING_BIAS})
    assert (response.output_ids, response.finish_reason, response.HasField("matched_token_id")) == (
        [eos_id],
        "stop",
        False,
    )
    assert engine.complete(PROMPT_IDS, logit_bias={eos_id: FORCING_BIAS}, ignore_eos=True).output_ids == [eos_id] * 8
    assert engine.complete(PROMPT_IDS, logit_bias={eos_id: FORCING_BIAS}, min_tokens=4).completion_tokens == 5


def test_generate_reports_matched_stop_token(engine):
    response = engine.complete(
        PROMPT_IDS, logit_bias={FORCED_TOKEN_ID: FORCING_BIAS}, stop_token_ids=[FORCED_TOKEN_ID], max_tokens=1
    )
    assert (response.output_ids, response.finish_reason, response.matched_token_id) == (
        [FORCED_TOKEN_ID],
        "stop",
        FORCED_TOKEN_ID,
    )


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_generate_stops_at_context_length(tmp_path, max_tokens):
    with run_engine(write_decoder_checkpoint(tmp_path, max_position_embeddings=40)) as engine:
        response = engine.complete(PROMPT_IDS, max_tokens=max_tokens, ignore_eos=True)
    assert (response.completion_tokens, response.finish_reason) == (37, "length")


def test_top_logprobs_start_with_sampled_token(engine):
    (greedy_top_logprobs,) = engine.complete(PROMPT_IDS, max_tokens=1, logprobs=3).output_logprobs.top_logprobs
    assert greedy_top_logprobs.values == sorted(set(greedy_top_logprobs.values), reverse=True)
    biased_logprobs = next(
        engine.start_generation(PROMPT_IDS, logprobs=3, logit_bias={FORCED_TOKEN_ID: FORCING_BIAS})
    ).chunk.output_logprobs
    assert biased_logprobs.token_ids == [FORCED_TOKEN_ID]
    assert biased_logprobs.top_logprobs[0].token_ids == [FORCED_TOKEN_ID, *greedy_top_logprobs.token_ids[:2]]
    assert biased_logprobs.top_logprobs[0].values == [*biased_logprobs.token_logprobs, *greedy_top_logprobs.values[:2]]
    sampled_only_logprobs = engine.complete(PROMPT_IDS, logprobs=0).output_logprobs
    assert (len(sampled_only_logprobs.token_logprobs), len(sampled_only_logprobs.top_logprobs)) == (8, 0)


@pytest.mark.parametrize(
    ("prompt", "params"),
    [
        ([], {}),
        ([1] * CONTEXT_LENGTH, {}),
        ([VOCAB_SIZE], {}),
        (PROMPT_IDS, {"max_tokens": 0}),
        (PROMPT_IDS, {"min_tokens": 9}),
        (PROMPT_IDS, {"temperature": math.nan}),
        (PROMPT_IDS, {"top_p": 1.5}),
        (PROMPT_IDS, {"repetition_penalty": -1}),
        (PROMPT_IDS, {"logit_bias": {-1: 1}}),
        (PROMPT_IDS, {"stop_token_ids": [VOCAB_SIZE]}),
        (PROMPT_IDS, {"logprobs": 21}),
        (PROMPT_IDS, {"n": 2, "temperature": 1}),
        (PROMPT_IDS, {"json_schema": "{"}),
        (PROMPT_IDS, {"structural_tag": "{}"}),
    ],
)
def test_generate_returns_invalid_argument_for_invalid_request(engine, prompt, params):
    with pytest.raises(grpc.RpcError) as error:
        engine.complete(prompt, **params)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_generate_accepts_overlong_varints_and_rejects_truncated_varints(engine):
    def generate_from_packed_ids(packed_ids):
        request = pb.GenerateRequest(
            tokenized=pb.TokenizedInput(input_ids=packed_ids), sampling_params={"temperature": 0, "max_tokens": 8}
        )
        return engine.channel.unary_stream(f"/{SERVICE}/Generate")(request.SerializeToString())

    (response,) = generate_from_packed_ids(b"\x85\x80\x00\x86\x80\x00\x87\x80\x00")
    assert vllm.GenerateResponse.FromString(response).complete == engine.complete(PROMPT_IDS)
    assert generate_from_packed_ids(b"\x85").code() == grpc.StatusCode.INVALID_ARGUMENT


def test_prefix_cache_reuses_full_blocks_of_prompt_and_output(engine):
    prompt = list(range(20, 100))
    uncached_completion = engine.complete(prompt, max_tokens=20, ignore_eos=True)
    cached_completion = engine.complete(prompt, max_tokens=20, ignore_eos=True)
    assert (uncached_completion.cached_tokens, cached_completion.cached_tokens, cached_completion.output_ids) == (
        0,
        64,
        uncached_completion.output_ids,
    )
    *chunks, last_response = engine.start_generation([*prompt, *uncached_completion.output_ids, 5])
    assert {response.chunk.cached_tokens for response in chunks} == {last_response.complete.cached_tokens} == {96}
    assert engine.complete([19, *prompt[1:]]).cached_tokens == 0


def test_concurrent_requests_match_sequential_output(engine):
    requests = [([10 + seed] * 5, {"temperature": 1, "seed": seed, "max_tokens": 9}) for seed in range(20)]
    calls = [engine.start_generation(prompt, stream=False, **params) for prompt, params in requests]
    assert [next(call).complete for call in calls] == [engine.complete(prompt, **params) for prompt, params in requests]


def test_abort_ends_stream_with_empty_chunk(engine):
    call = engine.start_generation(PROMPT_IDS, "request-to-abort", **UNLIMITED_OUTPUT_PARAMS)
    next(call)
    abort_requests(engine, "unknown", "request-to-abort")
    *_, empty_response, last_response = call
    assert empty_response.chunk == vllm.GenerateStreamChunk(prompt_tokens=3)
    assert last_response.complete == vllm.GenerateComplete(finish_reason="abort", prompt_tokens=3)
    assert call.code() == grpc.StatusCode.OK


def test_queued_request_starts_when_running_request_is_cancelled(engine):
    running_ids = [str(index) for index in range(engine.GetServerInfo(vllm.GetServerInfoRequest()).max_num_seqs)]
    running_calls = [
        engine.start_generation(PROMPT_IDS, request_id, **UNLIMITED_OUTPUT_PARAMS) for request_id in running_ids
    ]
    for call in running_calls:
        next(call)
    aborted_call = engine.start_generation(PROMPT_IDS, "queued-request")
    queued_call = engine.start_generation(PROMPT_IDS, stream=False)
    for _ in range(300):
        next(running_calls[0])
    abort_requests(engine, "queued-request")
    assert [response.complete.finish_reason for response in aborted_call] == ["", "abort"]
    running_calls.pop().cancel()
    assert next(queued_call).complete.finish_reason == "length"
    abort_requests(engine, *running_ids)
    assert {list(call)[-1].complete.finish_reason for call in running_calls} == {"abort"}


def test_long_prefill_interleaves_with_other_requests_and_stops_when_cancelled(engine):
    prompt = [100] * (CONTEXT_LENGTH - 1)
    call = engine.start_generation(prompt)
    # Wait until the long prefill has started. Each iteration caches one block fewer than the next one
    # requires, so only the long prefill can end the loop.
    prefix_length = KV_BLOCK_SIZE
    while engine.complete(prompt[: prefix_length + 1], max_tokens=1).cached_tokens < prefix_length:
        prefix_length += KV_BLOCK_SIZE
    call.cancel()
    engine.complete(PROMPT_IDS, max_tokens=1000, ignore_eos=True)  # More steps than the full prefill needs.
    assert engine.complete(prompt[:8193], max_tokens=1).cached_tokens < 8192


def test_engine_fails_to_start_when_port_is_in_use(engine, model_directory):
    assert f"127.0.0.1:{engine.port}: the port is taken" in get_startup_error(model_directory, engine.port)


def test_embed_is_rejected_for_decoder_model(engine):
    with pytest.raises(grpc.RpcError, match="is not an embedding model") as error:
        engine.Embed(vllm.EmbedRequest(tokenized=vllm.TokenizedInput(input_ids=PROMPT_IDS)))
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
