"""The compose files are valid, and their commands and environment variables start a working stack."""

import json
import re
import subprocess

import httpx2
import pytest

from tests.support.compose import (
    COMPOSE_DIRECTORY,
    LocalStack,
    load_base_services,
    load_merged_services,
    run_compose_config,
)
from tests.support.process import build_environment, run_tokenbus
from tests.support.stack import MODEL_DOWNLOAD_TIMEOUT_S
from tests.support.waiting import DEFAULT_TIMEOUT_S, wait_until
from tokenbus.schemas.settings import Settings

API_KEY = "test-api-key"
SECRETS = {
    "NATS_PASSWORD": "12e4f0c9a7",  # Unquoted, the broker would parse it as a number.
    "TOKENBUS_API_KEY": f"team:{API_KEY}",
    "METRICS_KEY": "test-metrics-key",
    "GRAFANA_PASSWORD": "test-grafana-password",
}
VARIABLES = SECRETS | {"MODEL": "acme/model"}
OVERLAYS = ("vllm", "cluster", "monitoring")
WORKER_SERVICES = ("preprocess", "dispatch", "postprocess", "jobs", "tools")


@pytest.mark.parametrize("overlays", [(), *((name,) for name in OVERLAYS), OVERLAYS], ids="+".join)
def test_compose_files_are_valid_and_publish_only_authenticated_services(overlays):
    services = load_merged_services(VARIABLES, *overlays)
    published_hosts = {name: service["ports"][0]["host_ip"] for name, service in services.items() if "ports" in service}
    assert published_hosts == dict.fromkeys({"ingress", "grafana"} & services.keys(), "127.0.0.1")
    for service in services.values():
        assert "healthcheck" in service
        assert "container_name" not in service  # A fixed name prevents `--scale`.
        assert all(
            (COMPOSE_DIRECTORY / volume["source"]).exists()
            for volume in service.get("volumes", [])
            if volume["type"] == "bind"
        )
    for name in ("ingress", *WORKER_SERVICES):
        variables = services[name]["environment"]
        assert variables.get("TOKENBUS_REPLICAS") == ("3" if "cluster" in overlays else None)
        option_names = {key.removeprefix("TOKENBUS_").lower() for key, value in variables.items() if value}
        assert option_names <= set(Settings.__struct_fields__)


@pytest.mark.parametrize("secret_name", SECRETS)
def test_compose_config_fails_when_secret_is_empty(secret_name):
    result = run_compose_config(VARIABLES | {secret_name: ""}, *OVERLAYS)
    assert result.returncode
    assert secret_name in result.stderr


@pytest.mark.parametrize("overlays", [(), ("cluster",)], ids=["single", "cluster"])
def test_broker_accepts_compose_configuration(overlays, tmp_path):
    services = load_merged_services(SECRETS, *overlays)
    command = LocalStack(services, tmp_path).create_process("nats").command
    subprocess.run([*command, "-t"], env=build_environment(services["nats"]["environment"]), check=True)


def start_services(stack, enter_context):
    """Start every service of `stack`, wait for readiness, and return the processes by name and an HTTP client."""
    processes = {name: enter_context(stack.create_process(name)) for name in stack.services}
    url = f"http://{stack.get_address('ingress', 8000)}"
    http_client = httpx2.Client(
        base_url=url, headers={"x-api-key": API_KEY}, timeout=DEFAULT_TIMEOUT_S, trust_env=False
    )

    def is_ready():
        assert all(process.child.poll() is None for process in processes.values())
        try:
            return http_client.get("/health/ready").is_success
        except httpx2.TransportError:
            return False

    wait_until(is_ready, "the stack to serve", timeout_s=MODEL_DOWNLOAD_TIMEOUT_S)
    return processes, http_client


def post_response(http_client, **fields):
    body = {"model": "granite-4.0-350m", "input": "Say hello.", "max_output_tokens": 16, "temperature": 0}
    return http_client.post("/v1/responses", json=body | fields).raise_for_status().json()


@pytest.mark.embedded_engine
@pytest.mark.timeout(900)  # The first run downloads the model.
def test_compose_services_serve_embedded_model(enter_context, tmp_path):
    stack = LocalStack(load_base_services(SECRETS), tmp_path)
    enter_context(stack.create_process("postprocess", replica_number=2))
    _, http_client = start_services(stack, enter_context)
    first_response = post_response(http_client)
    background_response = post_response(http_client, background=True, previous_response_id=first_response["id"])
    wait_until(
        lambda: http_client.get(f"/v1/responses/{background_response['id']}").json()["usage"],
        "the background response to finish",
    )
    assert http_client.get("/v1/models", headers={"x-api-key": "wrong-api-key"}).status_code == 401
    assert "credentials" in run_tokenbus("status", "--nats", stack.get_address("nats", 4222)).stdout

    metrics = http_client.get("/metrics").text
    assert len(set(re.findall(r'process="(postprocess-\w+)"', metrics))) == 2
    panels = json.loads((COMPOSE_DIRECTORY / "monitoring/dashboard.json").read_text())["panels"]
    dashboard_metric_names = {name for panel in panels for name in re.findall(r"tokenbus_\w+", str(panel["targets"]))}
    assert {name for name in dashboard_metric_names if re.sub("_(bucket|sum|count)$", "", name) not in metrics} == set()
    for name in ("ingress", "engine", "dispatch", "nats"):
        assert stack.is_healthy(name), name


@pytest.mark.embedded_engine
@pytest.mark.timeout(900)
def test_cluster_retains_response_when_one_broker_is_killed(enter_context, tmp_path):
    stack = LocalStack(load_merged_services(SECRETS, "cluster"), tmp_path)
    processes, http_client = start_services(stack, enter_context)
    response = post_response(http_client)
    processes["nats"].kill()
    wait_until(
        lambda: http_client.get(f"/v1/responses/{response['id']}").json() == response,
        "the response to be read",
        timeout_s=60,
    )
