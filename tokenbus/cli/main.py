"""The command-line entry point. Each command imports its modules lazily, to reduce startup time and memory."""

import argparse
import logging
import os
from importlib.metadata import version

from tokenbus.cli.key_files import check_credential_files
from tokenbus.cli.logging_config import configure_logging
from tokenbus.cli.options import SETTING_NAMES, add_options, read_settings
from tokenbus.cli.progress import get_progress_fd
from tokenbus.cli.references import check_variable_names, find_reference_errors
from tokenbus.schemas.settings import DEFAULT_HTTP_PORT, DEFAULT_MODEL, Settings

log = logging.getLogger(__name__)

WORKER_ROLES = ("preprocess", "dispatch", "postprocess", "jobs", "tools")
_BROKER_SETTINGS = "nats nats_creds tls_ca tls_cert tls_key"
_ROLE_SETTINGS = f"{_BROKER_SETTINGS} replicas drain_seconds otlp_endpoint log_level log_format"
_JOB_SETTINGS = "max_file_mb max_batch_lines mcp_server mcp_timeout"
# For each command: its summary, and the space-separated Settings fields that it accepts as flags.
_COMMANDS = {
    "up": (
        "start the broker, an engine and every role, and restart any that exit or freeze",
        " ".join(name for name in SETTING_NAMES if name != "url"),
    ),
    "ingress": (
        "serve the HTTP APIs",
        "host port api_key allow_no_keys rate_limit concurrency_limit max_requests alias retention allow_origin"
        f" metrics_key stream_buffer_mb memory_budget_mb {_JOB_SETTINGS} {_ROLE_SETTINGS} config",
    ),
    "worker": (
        "run one worker",
        f"backend tokenizer family chat_template engine_capacity alias {_JOB_SETTINGS} {_ROLE_SETTINGS} config",
    ),
    "engine": ("serve a small model on the CPU", "host port model precision log_level log_format config"),
    "batch": ("run a JSON Lines file of requests as a batch", "url port api_key model config"),
    "status": ("show the live processes, the engines' load and running batches", f"data_dir {_BROKER_SETTINGS} config"),
}
# By command, the help of the options whose meaning differs from that in `up`.
_OPTION_DESCRIPTIONS = {
    "up": {"port": f"port of the HTTP APIs (default: {DEFAULT_HTTP_PORT})"},
    "ingress": {"port": f"port of the HTTP APIs (default: {DEFAULT_HTTP_PORT})"},
    "engine": {
        "port": "port of the gRPC server (default: 50051)",
        "model": f"Hugging Face name or directory of the model to serve (default: {DEFAULT_MODEL})",
    },
    "batch": {
        "url": "base URL of the server that runs the batch (default: http://127.0.0.1:PORT)",
        "port": f"port of the server on this host, if --url is not set (default: {DEFAULT_HTTP_PORT})",
        "api_key": "API key to send to the server",
        "model": "model for the requests that name none",
    },
    "status": {
        "data_dir": "data directory of the running `tokenbus up`, if --nats is not set",
        "tls_ca": "CA certificate file for a tls:// broker",
        "tls_cert": "client certificate file for mutual TLS (mTLS) with the broker",
    },
}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tokenbus", description="A gateway for your own vLLM and SGLang servers.")
    parser.add_argument("--version", action="version", version=version("tokenbus"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, setting_names) in _COMMANDS.items():
        epilog = "Every option is also an environment variable: --log-level is TOKENBUS_LOG_LEVEL."
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        if name == "worker":
            command.add_argument("role", choices=WORKER_ROLES)
        if name == "batch":
            command.add_argument("file", metavar="FILE", help="the input file, or the id of a batch to attach to")
            command.add_argument(
                "-o", "--output", metavar="FILE", help="output file for the results (default: standard output)"
            )
        if name == "status":
            command.add_argument("--watch", action="store_true", help="refresh continuously")
            command.add_argument(
                "--here", action="store_true", help="show only this host's processes, and fail if there are none"
            )
        add_options(command, setting_names.split(), _OPTION_DESCRIPTIONS.get(name, {}))
    return parser


def _check_references(settings: Settings, setting_names: list[str]) -> None:
    for message in find_reference_errors(settings, setting_names).values():
        if get_progress_fd() is None:
            raise SystemExit(f"tokenbus: {message}")
        # `up` checked these at its start. A later edit of the file must not prevent the restart of a role.
        log.error("%s", message)


def main() -> None:
    arguments = _build_parser().parse_args()
    check_variable_names(os.environ)
    settings = read_settings(arguments)
    check_credential_files(settings)
    role = getattr(arguments, "role", arguments.command)
    configure_logging(role, settings)
    setting_names = _COMMANDS[arguments.command][1].split()
    if role != "batch":  # Its --model names a served model, not a directory.
        _check_references(settings, setting_names)
    if role == "up":
        from tokenbus.cli.up import run_all_roles

        run_all_roles(settings, [name for name in WORKER_ROLES if name != "tools" or settings.mcp_server])
    elif role == "batch":
        from tokenbus.cli.batch import run_batch

        run_batch(settings, arguments.file, arguments.output)
    elif role == "status":
        from tokenbus.cli.status import show_status

        show_status(settings, watch=arguments.watch, local_only=arguments.here)
    else:
        from tokenbus.cli.roles import run_role

        run_role(role, settings, lambda: read_settings(arguments), setting_names)
