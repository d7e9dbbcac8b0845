"""Validates the TLS and NATS credential files at startup."""

import contextlib
import re
import ssl
from collections.abc import Iterator

from tokenbus.bus.credentials import read_nats_creds
from tokenbus.schemas.settings import Settings

_NATS_CREDS_PATTERN = re.compile(r"BEGIN NATS USER JWT.*\n\S+\n(?s:.*)BEGIN USER NKEY SEED.*\n\w{58}\n")


def check_credential_files(settings: Settings) -> None:
    """Exit if a file is invalid. Otherwise gRPC would abort the process, and nats-py would raise or retry forever."""
    if settings.tls_key and not settings.tls_cert:
        raise SystemExit("tokenbus: --tls-key needs --tls-cert.")
    if ca_path := settings.tls_ca:
        with _exit_on_read_error(f"--tls-ca {ca_path}", "certificates in PEM"):
            ssl.create_default_context(cafile=ca_path)
    if cert_path := settings.tls_cert:
        with _exit_on_read_error(
            f"--tls-cert {cert_path} with --tls-key {settings.tls_key}", "a certificate and its key in PEM"
        ):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert_path, settings.tls_key, password="")
    if creds_path := settings.nats_creds:
        with _exit_on_read_error(f"--nats-creds {creds_path}", "NATS credentials"):
            if not _NATS_CREDS_PATTERN.search(read_nats_creds(creds_path)):
                raise ValueError("it needs a user's JWT and seed")


@contextlib.contextmanager
def _exit_on_read_error(option: str, expected_format: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise SystemExit(f"tokenbus: {option} cannot be read as {expected_format}: {error}") from None
