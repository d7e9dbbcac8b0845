"""Options from the command line, the environment and a config file, and startup errors."""

import pytest

from tests.support.api_variants import RESPONSES_PATH
from tests.support.jetstream import RESPONSES_STREAM, JetStreamInspector
from tests.support.mock_vllm import MockVllmEngine
from tests.support.ports import find_free_port
from tests.support.process import run_tokenbus
from tests.support.raw_http import assert_error_response
from tests.support.stack import Server
from tests.support.templates import read_template

HOUR_S = 3600
MAX_AGE_TO_RETENTION_RATIO = 1.5  # The JetStream stream's `max_age` divided by `--retention`.
ALLOWED_ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def configured_server(model, tmp_path_factory):
    """A server configured by flags, variables and a file, in a directory with packages named like tokenbus's."""
    project_directory = tmp_path_factory.mktemp("project")
    port = find_free_port()
    for package in ["schemas", "workers", "bus", "ingress", "protos", "tokenbus"]:
        (project_directory / package).mkdir()
        (project_directory / package / "__init__.py").write_text("raise SystemExit('imported a package of the user')")
    with MockVllmEngine(model) as engine:
        (project_directory / "tokenbus.toml").write_text(
            f"""
            backend = ["{engine.url}"]
            alias = ["from-file={engine.name}"]
            retention = "1h"
            port = {find_free_port()}
            """
        )
        env = {
            "TOKENBUS_PORT": str(find_free_port()),
            "TOKENBUS_RETENTION": "12h",
            "TOKENBUS_DATA_DIR": "from-environment",
            "TOKENBUS_ALLOW_ORIGIN": ALLOWED_ORIGIN,
        }
        options = ("--config", "tokenbus.toml", "--port", port, "--chat-template", "with,comma.jinja")
        (project_directory / "with,comma.jinja").write_text(read_template("qwen3"))
        with Server("up", *options, port=port, directory=project_directory, env=env) as server:
            server.wait_until_ready()
            yield server


def test_packages_in_working_directory_do_not_shadow_tokenbus(configured_server):
    assert configured_server.client.responses.create(model="scripted", input="Hi").output_text == "Hello there."
    assert "imported a package of the user" not in configured_server.log


def test_options_are_read_from_config_file(configured_server):
    assert configured_server.client.responses.create(model="from-file", input="Hi").output_text == "Hello there."


def test_environment_overrides_config_file(configured_server):
    broker_url = (configured_server.directory / "from-environment" / "broker.url").read_text().strip()
    jetstream = JetStreamInspector(broker_url)
    assert jetstream.get_streams()[RESPONSES_STREAM].config.max_age == MAX_AGE_TO_RETENTION_RATIO * 12 * HOUR_S


def test_retention_defaults_to_thirty_days(stack):
    max_age_s = stack.jetstream.get_streams()[RESPONSES_STREAM].config.max_age
    assert max_age_s == MAX_AGE_TO_RETENTION_RATIO * 30 * 24 * HOUR_S


def test_cors_accepts_only_allowed_origin(configured_server):
    preflight_headers = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    preflight = configured_server.http.options(RESPONSES_PATH, headers={"Origin": ALLOWED_ORIGIN, **preflight_headers})
    body = {"model": "scripted", "input": "Hi"}
    post_response = configured_server.http.post(RESPONSES_PATH, json=body, headers={"Origin": ALLOWED_ORIGIN})
    for response in [preflight, post_response]:
        assert response.is_success
        assert response.headers["access-control-allow-origin"] == ALLOWED_ORIGIN
    denied_headers = {"Origin": f"{ALLOWED_ORIGIN}.elsewhere.example"}
    assert_error_response(configured_server.http.post(RESPONSES_PATH, json=body, headers=denied_headers), 403)


@pytest.fixture
def run_failing_up(tmp_path):
    """`run_failing_up(*options)` runs `tokenbus up`, asserts that it fails without a traceback, and returns stdout."""

    def run_command(*options, env=None):
        backend = f"grpc://127.0.0.1:{find_free_port()}"
        result = run_tokenbus(
            "up", "--port", find_free_port(), "--data-dir", tmp_path, "--backend", backend, *options, env=env
        )
        assert result.returncode != 0
        assert "Traceback" not in result.stdout
        return result.stdout

    return run_command


@pytest.mark.parametrize(("option", "value"), [("retention", "soon"), ("alias", "fast")])
def test_up_names_option_when_value_is_invalid(run_failing_up, option, value):
    assert option in run_failing_up(f"--{option}", value).splitlines()[-1]


@pytest.mark.parametrize(("option", "valid_choice"), [("--log-level", "warning"), ("--precision", "float32")])
def test_up_lists_valid_choices_when_choice_is_invalid(run_failing_up, option, valid_choice):
    assert valid_choice in run_failing_up(option, "invalid-choice")


def test_up_names_unknown_config_file_key(run_failing_up, tmp_path):
    (tmp_path / "tokenbus.toml").write_text('retension = "1h"')
    assert "retension" in run_failing_up("--config", tmp_path / "tokenbus.toml")


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [("", "does not read"), ("{{ .Prompt }}", "does not read"), ('{"chat_template": "{{ messages }}"}', "is JSON")],
)
def test_up_rejects_invalid_chat_template_file(run_failing_up, tmp_path, content, expected_error):
    (tmp_path / "template").write_text(content)
    assert expected_error in run_failing_up("--chat-template", tmp_path / "template")


def test_up_prints_install_commands_when_nats_server_is_missing(run_failing_up, tmp_path):
    # An empty PATH is insufficient, because tokenbus also searches Debian's install directory.
    (tmp_path / "sitecustomize.py").write_text("import shutil\nshutil.which = lambda *args, **kwargs: None")
    output = run_failing_up(env={"PYTHONPATH": str(tmp_path)})
    assert "apt-get install nats-server" in output
    assert "brew install nats-server" in output
