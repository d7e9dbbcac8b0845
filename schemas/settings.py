"""Defines every option. Flags, TOKENBUS_* environment variables and the TOML file are all parsed into Settings."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
DEFAULT_HTTP_PORT = 8000
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}

type BackendUrl = Annotated[str, Meta(pattern=r"^grpcs?://([\w.-]+|\[[\da-f:]+\]):[1-6]?\d{1,4}/?$")]
_BROKER_URL_PATTERN = r"((nats|tls)://)?([^\s,/]*@)?([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?/?"
type BrokerUrls = Annotated[str, Meta(pattern=f"^{_BROKER_URL_PATTERN}(,{_BROKER_URL_PATTERN})*$")]
type ApiKey = Annotated[str, Meta(pattern=r"^([\w.@-]{1,64}:)?[^\s,:]{8,}$")]
type MetricsKey = Annotated[str, Meta(pattern=r"^[^\s,:]{8,}$")]
type TenantLimit = Annotated[str, Meta(pattern=r"^([\w.@-]+=)?\d+$")]
type McpServerSpec = Annotated[str, Meta(pattern=r"^([\w.@-]{1,64}:)?[\w-]+=https?://\S+$")]
type ModelAlias = Annotated[str, Meta(pattern=r"^[^=]+=.+$")]


# Changes to these in the configuration file apply without a restart.
RELOADABLE_SETTINGS = ("backend", "api_key", "metrics_key", "rate_limit", "concurrency_limit")


def parse_scoped_values(values: list[str]) -> dict[str, str]:
    """Parse `values` of the form VALUE or SCOPE=VALUE into a dict by scope. A bare VALUE has an empty scope."""
    return {scope: value for scope, _, value in (text.rpartition("=") for text in values)}


def split_api_key(setting: str) -> tuple[str, str]:
    """Split TENANT:KEY into (tenant, key). A bare KEY has an empty tenant."""
    tenant, _, key = setting.rpartition(":")
    return tenant, key


def parse_duration(duration: str) -> int:
    """Convert a `duration` such as "90m" or "7d" to seconds."""
    return int(duration[:-1]) * _SECONDS_PER_UNIT[duration[-1]]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: Annotated[str, Meta(description="IP address or host name to listen on")] = "127.0.0.1"
    port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)] | None,
        Meta(description="port to listen on (default: 8000; 50051 for `engine`)"),
    ] = None
    data_dir: Annotated[str, Meta(description="data directory of the embedded NATS broker")] = "~/.local/share/tokenbus"
    backend: Annotated[
        list[BackendUrl],
        Meta(
            description="gRPC address of a vLLM or SGLang server, as grpc://HOST:PORT or, with TLS, grpcs://HOST:PORT"
        ),
    ] = []
    model: Annotated[
        str | None,
        Meta(
            description=f"Hugging Face name or directory of the embedded engine's model (default: {DEFAULT_MODEL});"
            " with --backend, an alias for the served model"
        ),
    ] = None
    precision: Annotated[
        Literal["int8", "float32"],
        Meta(description="weight precision (quantization) of the embedded engine: int8 or float32"),
    ] = "int8"
    nats: Annotated[
        BrokerUrls | None,
        Meta(description="NATS broker URL, as nats://USER:PASSWORD@HOST:PORT; comma-separated for a cluster"),
    ] = None
    alias: Annotated[list[ModelAlias], Meta(description="model alias, as NAME=MODEL")] = []
    family: Annotated[
        list[str],
        Meta(description="model family, which selects the tool calling and reasoning parser, as [MODEL=]FAMILY"),
    ] = []
    chat_template: Annotated[list[str], Meta(description="Jinja chat template, as [MODEL=]FILE")] = []
    retention: Annotated[
        Annotated[str, Meta(pattern=r"^[1-9]\d{0,4}[smhd]$")] | None,
        Meta(
            description="retention period (TTL) of stored responses, such as 90m, 12h or 7d"
            " (default: 30d, or a longer value set earlier)"
        ),
    ] = None
    allow_origin: Annotated[list[str], Meta(description="browser origin allowed by CORS")] = []
    stream_buffer_mb: Annotated[
        float, Meta(gt=0, description="maximum unsent output per stream in MiB, above which the stream is cancelled")
    ] = 8
    memory_budget_mb: Annotated[
        float, Meta(gt=0, description="memory limit per ingress for request bodies and unsent output, in MiB")
    ] = 512
    mcp_server: Annotated[
        list[McpServerSpec],
        Meta(description="MCP server for tool calling, as LABEL=URL or, for one tenant, TENANT:LABEL=URL"),
    ] = []
    mcp_timeout: Annotated[float, Meta(gt=0, description="timeout of an MCP call, in seconds")] = 60
    max_file_mb: Annotated[float, Meta(gt=0, description="maximum size of an uploaded file or batch, in MiB")] = 200
    max_batch_lines: Annotated[int, Meta(ge=1, description="maximum number of requests in a batch")] = 50_000
    engine_capacity: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="concurrent requests per engine, for batch scheduling (default: as reported, or 64)"),
    ] = None
    replicas: Annotated[int, Meta(ge=1, le=5, description="replication factor of stored data on a NATS cluster")] = 1
    url: Annotated[
        str | None, Meta(description="base URL of the server for `batch` (default: http://127.0.0.1:8000)")
    ] = None
    api_key: Annotated[
        list[ApiKey], Meta(description="API key for authentication, of 8 or more characters, as KEY or TENANT:KEY")
    ] = []
    metrics_key: Annotated[
        list[MetricsKey], Meta(description="key of 8 or more characters that gives access only to /metrics")
    ] = []
    allow_no_keys: Annotated[
        bool, Meta(description="allow listening on a non-loopback address without authentication")
    ] = False
    rate_limit: Annotated[
        list[TenantLimit], Meta(description="rate limit per tenant in requests per minute, as N or TENANT=N")
    ] = []
    concurrency_limit: Annotated[
        list[TenantLimit], Meta(description="maximum concurrent requests per tenant, as N or TENANT=N")
    ] = []
    max_requests: Annotated[
        int, Meta(ge=1, description="maximum running and queued requests per ingress, above which it returns 429")
    ] = 8192
    drain_seconds: Annotated[float, Meta(ge=0, description="graceful shutdown timeout after SIGTERM, in seconds")] = 30
    tokenizer: Annotated[
        list[str], Meta(description="tokenizer directory or Hugging Face NAME[@REVISION], as [MODEL=]SOURCE")
    ] = []
    nats_creds: Annotated[str | None, Meta(description="NATS credentials (.creds) file")] = None
    tls_ca: Annotated[str | None, Meta(description="CA certificate file for tls:// brokers and grpcs:// engines")] = (
        None
    )
    tls_cert: Annotated[
        str | None, Meta(description="client certificate file for mutual TLS (mTLS) with brokers and engines")
    ] = None
    tls_key: Annotated[
        str | None, Meta(description="private key file for --tls-cert, unless that file includes the key")
    ] = None
    otlp_endpoint: Annotated[
        str | None, Meta(description="OpenTelemetry (OTLP) endpoint for tracing, as http://HOST:4318")
    ] = None
    config: Annotated[str | None, Meta(description="TOML configuration file, with the other options as keys")] = None
    log_format: Annotated[
        Literal["json", "text"] | None,
        Meta(description="log format: json or text (default: text on a terminal, otherwise json)"),
    ] = None
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="log level: debug, info, warning or error")
    ] = "info"

    @property
    def http_port(self) -> int:
        return self.port or DEFAULT_HTTP_PORT

    @property
    def retention_s(self) -> float | None:
        return parse_duration(self.retention) if self.retention else None

    @property
    def max_file_bytes(self) -> int:
        return int(self.max_file_mb * 2**20)

    @property
    def origins(self) -> list[str]:
        return [origin.rstrip("/").lower() for origin in self.allow_origin]

    @property
    def mcp_servers(self) -> dict[str, str]:
        return dict(server.split("=", 1) for server in self.mcp_server)

    @property
    def aliases(self) -> dict[str, str]:
        return dict(alias.split("=", 1) for alias in self.alias)
