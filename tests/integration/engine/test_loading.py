"""Model resolution, download and validation in the embedded engine."""

import hashlib
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest

from tests.support.checkpoints import GRANITE_HYBRID_OVERRIDES, QWEN3_OVERRIDES, write_decoder_checkpoint
from tests.support.embedded_engine import EngineClient, get_startup_error, run_engine, run_engine_process
from tests.support.ports import find_free_port
from tokenbus.engine.checkpoint import resolve_model_directory
from tokenbus.engine.model_files import ModelError
from tokenbus.engine.server import load_service

MODEL_NAME = "acme/tiny"


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        directory = self.server.directory
        path = self.path.partition("?")[0]
        file = directory / path.rpartition("/")[2]
        status = 404
        body = b""
        headers = {"X-Error-Code": "RepoNotFound"}
        if path.startswith(f"/api/models/{MODEL_NAME}/tree/"):
            listing = [{"type": "file", "path": entry.name, "size": 1, "oid": "0"} for entry in directory.iterdir()]
            status = 200
            body = json.dumps(listing).encode()
            headers = {}
        elif path.startswith(f"/{MODEL_NAME}/resolve/"):
            status = 200
            body = file.read_bytes()
            headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha1(file.name.encode()).hexdigest()}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.server.requested_files.add(file.name)
        return body

    def do_GET(self):
        body = self.do_HEAD()
        if self.server.should_stall and self.path.endswith(".safetensors"):
            self.server.stall_started.set()
            self.rfile.read()  # Blocks until the client disconnects.
        else:
            self.wfile.write(body)


@pytest.fixture
def hub(tmp_path):
    """A mock Hugging Face Hub that serves the files in `hub.directory` as MODEL_NAME."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory = tmp_path / "hub"
        server.requested_files = set()
        server.should_stall = False
        server.stall_started = threading.Event()
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_download_skips_unused_files_and_is_cached(hub):
    write_decoder_checkpoint(hub.directory, sharded=True)
    unused_files = {"pytorch_model.bin", "consolidated.safetensors"}
    for name in unused_files:
        (hub.directory / name).touch()
    with run_engine(MODEL_NAME, **hub.environment) as engine:
        first_completion = engine.complete([1])
    assert not hub.requested_files & unused_files
    hub.requested_files.clear()
    with run_engine(MODEL_NAME, **hub.environment) as engine:
        assert engine.complete([1]) == first_completion
    assert not hub.requested_files


def test_engine_rejects_unsupported_architecture_before_downloading_weights(hub):
    write_decoder_checkpoint(hub.directory)
    (hub.directory / "config.json").write_text('{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}')
    startup_error = get_startup_error(MODEL_NAME, **hub.environment)
    assert f"Cannot serve {MODEL_NAME}: its architecture is GPT2LMHeadModel" in startup_error
    assert "model.safetensors" not in hub.requested_files


@pytest.mark.parametrize("name", ["acme/missing", "/no/such/directory"])
def test_startup_error_names_unknown_model(hub, name):
    assert f"Cannot serve {name}: it was not found" in get_startup_error(name, **hub.environment)


def test_startup_error_reports_failed_download(hub):
    assert "downloading it failed" in get_startup_error(MODEL_NAME, **hub.environment | {"HF_HUB_OFFLINE": "1"})


def test_engine_exits_on_sigint_during_download_and_completes_it_after_restart(hub):
    write_decoder_checkpoint(hub.directory)
    hub.should_stall = True
    with run_engine_process(MODEL_NAME, find_free_port(), HF_HUB_DOWNLOAD_TIMEOUT="3600", **hub.environment) as process:
        hub.stall_started.wait()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    hub.should_stall = False
    with run_engine(MODEL_NAME, **hub.environment) as engine:
        assert engine.complete([1]).output_ids


def test_engine_exits_on_sigint_during_stream(tmp_path):
    port = find_free_port()
    with (
        run_engine_process(write_decoder_checkpoint(tmp_path), port) as process,
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):
        grpc.channel_ready_future(channel).result()
        call = EngineClient(channel, port).start_generation([1], max_tokens=None, ignore_eos=True)
        next(call)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
        with pytest.raises(grpc.RpcError) as error:
            list(call)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope scaling is 'linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope scaling is 'yarn'"),
        ({"architectures": ["Qwen2ForCausalLM"]}, "architecture is Qwen2ForCausalLM.*--backend"),
        (GRANITE_HYBRID_OVERRIDES | {"layer_types": ["mamba", "attention"]}, "GraniteMoeHybrid.*mamba.*--backend"),
        (GRANITE_HYBRID_OVERRIDES | {"num_local_experts": 4}, "4 experts"),
        (GRANITE_HYBRID_OVERRIDES | {"position_embedding_type": "nope"}, "'nope'"),
        (QWEN3_OVERRIDES | {"use_sliding_window": True}, "sliding window"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"head_dim": 100}, "head size is 100"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"num_hidden_layers": 3}, "no model.layers.2"),
    ],
)
def test_load_service_rejects_unsupported_config_with_cause(tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        load_service(MODEL_NAME, resolve_model_directory(str(write_decoder_checkpoint(tmp_path, **config))), "int8")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model-1.safetensors"])
def test_resolve_model_directory_names_missing_file(tmp_path, name):
    (write_decoder_checkpoint(tmp_path, sharded=True) / name).unlink()
    with pytest.raises(ModelError, match=name):
        resolve_model_directory(str(tmp_path))


def test_load_service_names_truncated_weights_file(tmp_path):
    weights_file = write_decoder_checkpoint(tmp_path) / "model.safetensors"
    weights_file.write_bytes(weights_file.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"model\.safetensors is unreadable"):
        load_service(MODEL_NAME, tmp_path, "int8")
