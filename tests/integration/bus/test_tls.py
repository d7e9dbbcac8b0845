"""TLS connections to the broker and to engines, and credentials for the broker."""

import base64
import json
import os

import grpc
import nkeys
import pytest
import trustme

from tests.support.api_variants import NON_STREAMING
from tests.support.broker import NATS_SERVER
from tests.support.mock_vllm import MockVllmEngine
from tests.support.ports import find_free_port
from tests.support.process import Process, run_tokenbus
from tests.support.stack import Stack, create_worker
from tests.support.waiting import wait_until

CERTIFICATE_AUTHORITY = trustme.CA()
CERTIFICATE = CERTIFICATE_AUTHORITY.issue_cert("localhost")
BROKER_PASSWORD = "secret-correct"
NKEY_SEED_LENGTH = 58


@pytest.fixture
def tls_options(tmp_path):
    """The `--tls-ca`, `--tls-cert` and `--tls-key` options, each followed by the path of a PEM file."""
    CERTIFICATE_AUTHORITY.cert_pem.write_to_path(ca_path := tmp_path / "ca.pem")
    CERTIFICATE.cert_chain_pems[0].write_to_path(cert_path := tmp_path / "cert.pem")
    CERTIFICATE.private_key_pem.write_to_path(key_path := tmp_path / "key.pem")
    return ("--tls-ca", ca_path, "--tls-cert", cert_path, "--tls-key", key_path)


@pytest.fixture
def tls_broker_url(tls_options, enter_context, tmp_path):
    """The URL, with credentials, of a broker that requires mutual TLS."""
    port = find_free_port()
    ca_path, cert_path, key_path = tls_options[1::2]
    command = [NATS_SERVER, "-a", "127.0.0.1", "-p", port, "-js", "-sd", tmp_path]
    command += ["--user", "tokenbus", "--pass", BROKER_PASSWORD]
    command += ["--tlsverify", "--tlscacert", ca_path, "--tlscert", cert_path, "--tlskey", key_path]
    broker = enter_context(Process(command, tmp_path / "broker"))
    wait_until(lambda: "Server is ready" in broker.log, "the broker to start")
    return f"tls://tokenbus:{BROKER_PASSWORD}@localhost:{port}"


@pytest.mark.parametrize("is_key_in_cert_file", [False, True])
def test_request_succeeds_over_mutual_tls(
    is_key_in_cert_file, tls_broker_url, tls_options, small_model, enter_context, tmp_path
):
    if is_key_in_cert_file:
        CERTIFICATE.private_key_and_cert_chain_pem.write_to_path(combined_path := tmp_path / "key-and-cert.pem")
        tls_options = (*tls_options[:2], "--tls-cert", combined_path)
    key_cert_pair = CERTIFICATE.private_key_pem.bytes(), CERTIFICATE.cert_chain_pems[0].bytes()
    credentials = grpc.ssl_server_credentials(
        [key_cert_pair], CERTIFICATE_AUTHORITY.cert_pem.bytes(), require_client_auth=True
    )
    engine = enter_context(MockVllmEngine(small_model, host="127.0.0.1", credentials=credentials))
    engine.url = f"grpcs://localhost:{engine.port}"
    stack = enter_context(Stack(tmp_path / "stack", engine, options=("--nats", tls_broker_url, *tls_options)))
    assert NON_STREAMING.send_prompt(stack.client, engine.name).content == "Hello there."

    # This worker connects by IP address, but the engine's certificate is valid only for "localhost".
    backend_url = f"grpcs://127.0.0.1:{engine.port}"
    mismatched_worker = enter_context(
        create_worker(tmp_path / "mismatched", tls_broker_url, "dispatch", "--backend", backend_url, *tls_options)
    )
    wait_until(lambda: "does not answer" in mismatched_worker.log, "the TLS handshake with the engine to fail")


def test_worker_rejects_broker_with_untrusted_certificate(tls_broker_url, enter_context, tmp_path):
    process = enter_context(create_worker(tmp_path / "worker", tls_broker_url, "jobs"))
    wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in process.log, "the certificate error to be logged")
    assert BROKER_PASSWORD not in process.log


def test_status_command_reports_wrong_password_without_printing_it(tls_broker_url, tls_options):
    result = run_tokenbus("status", "--nats", tls_broker_url.replace(BROKER_PASSWORD, "secret-wrong"), *tls_options)
    assert "refuses the credentials" in result.stdout and "secret-" not in result.stdout


@pytest.mark.parametrize(
    ("option", "content"),
    [
        ("--tls-ca", "not PEM"),
        ("--tls-ca", None),
        ("--tls-cert", "not PEM"),
        ("--tls-key", ""),
        ("--nats-creds", ""),
        ("--nats-creds", f"BEGIN USER NKEY SEED\n{'S' * NKEY_SEED_LENGTH}\n"),
    ],
)
def test_worker_reports_invalid_tls_or_credentials_file_at_startup(option, content, tls_options, tmp_path):
    invalid_path = tmp_path / "invalid-file"
    if content is not None:
        invalid_path.write_text(content)
    result = run_tokenbus("worker", "dispatch", *tls_options, option, invalid_path)
    assert result.returncode == 1 and f"{option} {invalid_path} " in result.stdout and "Traceback" not in result.stdout


def make_jwt(claim_type, subject, issuer):
    """Return a NATS JWT of `claim_type`, without limits, for the key pair `subject`, signed by `issuer`."""

    def encode_base64url(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    limits = dict.fromkeys(("subs", "data", "payload", "conn"), -1)
    claims = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    claims["nats"] = {"type": claim_type, "version": 2, "limits": limits, **limits}
    signing_input = b".".join(
        encode_base64url(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, claims)
    )
    return (signing_input + b"." + encode_base64url(issuer.sign(signing_input))).decode()


def test_credentials_file_authenticates_to_broker_in_operator_mode(enter_context, tmp_path):
    prefixes = nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER
    operator, account, user = (nkeys.from_seed(nkeys.encode_seed(os.urandom(32), prefix)) for prefix in prefixes)
    config_path = tmp_path / "broker.conf"
    config_path.write_text(
        f'operator: "{make_jwt("operator", operator, operator)}"\nresolver: MEMORY\n'
        f'resolver_preload: {{ {account.public_key.decode()}: "{make_jwt("account", account, operator)}" }}\n'
    )
    creds_sections = {"NATS USER JWT": make_jwt("user", user, account), "USER NKEY SEED": user.seed.decode()}
    creds_path = tmp_path / "user.creds"
    creds_path.write_text(
        "".join(
            f"-----BEGIN {name}-----\n{value}\n------END {name}------\n\n" for name, value in creds_sections.items()
        )
    )
    port = find_free_port()
    broker = enter_context(Process([NATS_SERVER, "-a", "127.0.0.1", "-p", port, "-c", config_path], tmp_path))
    wait_until(lambda: "Server is ready" in broker.log, "the broker to start")
    status_arguments = ("status", "--nats", f"nats://127.0.0.1:{port}")
    assert "the broker answers" in run_tokenbus(*status_arguments, "--nats-creds", creds_path).stdout
    # The same file with a byte order mark, trailing spaces and CRLF line endings.
    creds_path.write_text(creds_path.read_text().replace("\n", " \r\n"), "utf-8-sig")
    assert "the broker answers" in run_tokenbus(*status_arguments, "--nats-creds", creds_path).stdout
    assert "refuses the credentials" in run_tokenbus(*status_arguments).stdout
