"""The interface of an engine client, and the helpers that the vLLM and SGLang clients share."""

import json
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import grpc

from tokenbus.protos.vllm_service import Method
from tokenbus.schemas.bus_messages import EmbedRequest, GenerateRequest
from tokenbus.schemas.settings import Settings
from tokenbus.schemas.stored.tokens import TokenLogprobs
from tokenbus.workers.dispatch.token_forwarder import TokenForwarder

CALL_TIMEOUT_S = 3
PROBE_ID_PREFIX = "probe-"
PROBE_PROMPT = b"\x01"  # One packed token id, which is in every vocabulary.
MIN_LOGPROB = -9999.0  # Replaces -inf, which JSON cannot represent.
MIN_TOP_P = 1e-9  # Replaces top_p=0, which no engine interprets as greedy sampling.
_DEFAULT_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

# No keepalive pings: engines close a connection that pings frequently. Health checks detect dead connections.
_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.enable_http_proxy": 0,
    # Retries, channelz and the optional filters each cost CPU on every message.
    "grpc.enable_retries": 0,
    "grpc.enable_channelz": 0,
    "grpc.minimal_stack": 1,
}


class EngineInfo(NamedTuple):
    name: str
    context_length: int
    eos_ids: tuple[int, ...]  # Empty if the engine does not report them. They are then read from the model's files.
    default_sampling: dict[str, int | float]
    tokenizer_path: str
    supports_vision: bool
    capacity: int  # The maximum number of concurrent requests, or 0 if the engine does not report it.
    is_embedding: bool = False
    uses_generation_config: bool = False  # `default_sampling` lacks, and overrides, that of generation_config.json.


class EngineClient(Protocol):
    """A client for one engine's gRPC protocol.

    `is_serving`, `send_probe` and the `fetch_` methods raise AioRpcError, with UNIMPLEMENTED if the engine uses
    another protocol. `generate` and `embed` raise ApiError. Cancelling either aborts the engine's request.
    """

    received_message_count: int  # Of output. It shows progress, also while the engine answers no health checks.

    def __init__(self, channel: grpc.aio.Channel) -> None: ...

    async def is_serving(self) -> bool: ...

    async def fetch_identity(self) -> object:
        """Return the engine's description of its model, for comparison. It is cheap enough for every health check."""

    async def send_probe(self, request_id: str, *, is_embedding: bool) -> None:
        """Run PROBE_PROMPT for one token or an embedding, without a timeout."""

    async def fetch_info(self) -> EngineInfo: ...

    async def download_tokenizer_archive(self) -> bytes | None:
        """Return the tokenizer files as a ZIP archive, or None if the engine does not provide them."""

    async def generate(self, request: GenerateRequest, forwarder: TokenForwarder) -> None:
        """Run `request` and pass its output tokens to `forwarder`."""

    async def embed(self, request: EmbedRequest) -> tuple[list[float], int]:
        """Return the embedding and the prompt's token count."""


def open_channel(url: str, authority: str, settings: Settings) -> grpc.aio.Channel:
    """`authority` is the HOST:PORT that `url` was resolved from. A TLS certificate must match its host."""
    scheme, _, address = url.partition("://")
    options = [*_CHANNEL_OPTIONS.items(), ("grpc.default_authority", authority)]
    if scheme == "grpc":
        return grpc.aio.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(
        root_certificates=_read_optional_file(settings.tls_ca),
        private_key=_read_optional_file(settings.tls_key),
        certificate_chain=_read_optional_file(settings.tls_cert),
    )
    options.append(("grpc.ssl_target_name_override", authority.rpartition(":")[0]))
    return grpc.aio.secure_channel(address, credentials, options)


def _read_optional_file(path: str | None) -> bytes | None:
    return Path(path).read_bytes() if path else None


def create_stubs(channel: grpc.aio.Channel, service: str, methods: dict[str, Method]) -> dict[str, Any]:
    """Return a gRPC callable for each of `methods`, by method name."""
    return {
        name: (channel.unary_stream if method.is_streaming else channel.unary_unary)(
            f"/{service}/{name}", method.request_type.SerializeToString, method.response_type.FromString
        )
        for name, method in methods.items()
    }


def parse_sampling_defaults(defaults_json: str | bytes) -> dict[str, int | float]:
    defaults = json.loads(defaults_json or "{}") or {}
    return {name: defaults[name] for name in _DEFAULT_SAMPLING_FIELDS if defaults.get(name) is not None}


def build_token_logprobs(logprob: float, logprobs_by_id: dict[int, float], top_logprobs_count: int) -> TokenLogprobs:
    """Combine the sampled token's `logprob` with the `top_logprobs_count` highest entries of `logprobs_by_id`."""
    sorted_entries = sorted(logprobs_by_id.items(), key=lambda entry: -entry[1])
    top_logprobs = [(token_id, max(value, MIN_LOGPROB)) for token_id, value in sorted_entries[:top_logprobs_count]]
    return TokenLogprobs(max(logprob, MIN_LOGPROB), top_logprobs)
