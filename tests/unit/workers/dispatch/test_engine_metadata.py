"""An engine's errors, sampling defaults and tokenizer source."""

import asyncio
import logging

import grpc
import pytest

from tokenbus.schemas.settings import Settings
from tokenbus.workers.dispatch.client import EngineInfo
from tokenbus.workers.dispatch.engine_errors import convert_rpc_error
from tokenbus.workers.dispatch.tokenizer_files import TokenizerSource, get_default_sampling

INFO = EngineInfo("acme/model", 100, (), {"temperature": 0.5}, "acme/model", supports_vision=False, capacity=0)


@pytest.mark.parametrize(
    ("code", "status", "phrase"),
    [(grpc.StatusCode.DEADLINE_EXCEEDED, 429, "overloaded"), (grpc.StatusCode.UNAUTHENTICATED, 503, "API key")],
)
def test_queue_timeout_and_missing_key_are_not_engine_faults(code, status, phrase):
    error_info = convert_rpc_error(grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata())).info
    assert error_info.status == status and phrase in error_info.message


def test_generation_config_supplies_the_defaults_that_sglang_does_not_report():
    files = {"generation_config.json": b'{"temperature": 0.6, "top_k": 20, "do_sample": true}'}
    sglang_info = INFO._replace(uses_generation_config=True)
    assert get_default_sampling(sglang_info, files) == {"temperature": 0.5, "top_k": 20}
    assert get_default_sampling(sglang_info, {}) == get_default_sampling(INFO, files) == {"temperature": 0.5}


def test_tokenizer_is_downloaded_at_its_revision_and_the_commit_is_logged(monkeypatch, tmp_path, caplog):
    snapshots = {("acme/other", "v2"): tmp_path / "0123abc"}
    snapshots["acme/other", "v2"].mkdir()
    (tmp_path / "0123abc" / "tokenizer.json").write_text("{}")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, revision, **_: snapshots[name, revision])
    source = TokenizerSource(Settings(tokenizer=["acme/other@v2"]))
    with caplog.at_level(logging.INFO):
        assert asyncio.run(source.load_files(None, INFO)) == {"tokenizer.json": b"{}"}
    assert "at commit 0123abc" in caplog.text
