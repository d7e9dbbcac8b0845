"""`tokenbus up` and the processes that it supervises."""

import os
import signal
import socket
import stat
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.mock_vllm import MockVllmEngine
from tests.support.ports import find_free_port
from tests.support.process import TOKENBUS_EXECUTABLE, Process, is_alive, kill_processes, run_tokenbus
from tests.support.script import RepeatForever
from tests.support.stack import BROKER_PROCESS, ROLES, Stack
from tests.support.waiting import DEFAULT_TIMEOUT_S, wait_until


def test_supervisor_runs_each_role_in_separate_process(stack):
    assert len({stack.find_process(name).pid for name in [*ROLES, BROKER_PROCESS]}) == 5


def test_supervisor_prints_example_request(stack):
    wait_until(lambda: "curl" in stack.log, "an example in the output")
    assert f":{stack.port}/v1/" in stack.log


def test_processes_listen_only_on_loopback(stack):
    connections = [connection for process in stack.list_processes() for connection in process.net_connections()]
    listening_ips = {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
    assert listening_ips == {"127.0.0.1"}


def test_broker_rejects_client_without_password(stack):
    with socket.create_connection(("127.0.0.1", urlsplit(stack.broker_url).port), DEFAULT_TIMEOUT_S) as connection:
        reader = connection.makefile("rb")
        assert reader.readline().startswith(b"INFO")
        connection.sendall(b"CONNECT {}\r\nPING\r\n")
        assert b"Authorization Violation" in reader.readline()


def test_broker_password_is_hidden_from_other_users(stack):
    address = urlsplit(stack.broker_url)
    password = address.password or address.username
    assert len(password) >= 16
    assert stat.S_IMODE((stack.data_dir / "broker.url").stat().st_mode) == 0o600
    assert not any(password in " ".join(process.cmdline()) for process in stack.list_processes())
    assert password not in stack.log


@pytest.mark.skipif(not psutil.LINUX, reason="reads the memory maps of a process")
def test_ingress_loads_neither_tokenizers_nor_grpc(stack, create_response):
    def get_loaded_packages(role):
        path_parts = {
            part for memory_map in stack.find_process(role).memory_maps() for part in Path(memory_map.path).parts
        }
        return path_parts & {"tokenizers", "grpc"}

    create_response("second question", after=create_response("first question"))
    assert "tokenizers" in get_loaded_packages("preprocess")
    assert "grpc" in get_loaded_packages("dispatch")
    assert get_loaded_packages("ingress") == set()


def test_status_command_lists_workers_and_models(stack, engine):
    result = run_tokenbus("status", "--data-dir", stack.data_dir)
    assert result.returncode == 0, result.stdout
    for expected_text in ["preprocess", "dispatch", "postprocess", engine.name]:
        assert expected_text in result.stdout


def test_up_fails_when_data_directory_is_in_use(stack, create_response, engine):
    original_broker_url = stack.broker_url
    result = run_tokenbus("up", "--port", find_free_port(), "--data-dir", stack.data_dir, "--backend", engine.url)
    assert result.returncode != 0
    assert str(stack.data_dir) in result.stdout
    assert "Traceback" not in result.stdout
    assert stack.broker_url == original_broker_url
    assert create_response("Hi").output_text == "Hello there."


def test_sigint_stops_all_processes_while_stream_is_open(enter_context, model, tmp_path):
    engine = enter_context(MockVllmEngine(model))
    stack = enter_context(Stack(tmp_path, engine))
    engine.set_response([RepeatForever()])
    processes = stack.list_processes()
    with stack.client.responses.create(model=engine.name, input="Hi", stream=True):
        os.killpg(stack.child.pid, signal.SIGINT)
        assert stack.child.wait(DEFAULT_TIMEOUT_S) in (0, 128 + signal.SIGINT)
    assert not any(map(is_alive, processes))
    assert "Traceback" not in stack.log
    engine.wait_until_idle()


def test_up_ignores_sighup_under_nohup(tmp_path):
    port = find_free_port()
    options = ["--port", port, "--data-dir", tmp_path, "--backend", f"grpc://127.0.0.1:{find_free_port()}"]
    with Process(["nohup", TOKENBUS_EXECUTABLE, "up", *options], tmp_path) as process:
        wait_until(lambda: (tmp_path / "jetstream").exists(), "the broker to start")
        process.child.send_signal(signal.SIGHUP)
        process.child.send_signal(signal.SIGTERM)
        assert process.wait_for_log(r"stopping on \w+") == "stopping on SIGTERM"


def test_children_exit_when_supervisor_is_killed(enter_context, model, tmp_path):
    stack = enter_context(Stack(tmp_path, enter_context(MockVllmEngine(model))))
    processes = stack.list_processes()
    kill_processes(stack.child)
    wait_until(lambda: not any(map(is_alive, processes)), "the children to end")


def test_response_chains_continue_after_all_processes_are_killed(enter_context, model, tmp_path):
    engine = enter_context(MockVllmEngine(model))
    stack = enter_context(Stack(tmp_path, engine))

    def send_turn(text, previous_id=None):
        return stack.client.responses.create(model=engine.name, input=text, previous_response_id=previous_id)

    first_questions = ["first question", model.make_filler_text(1_500_000)]
    last_responses = {text: send_turn("second question", send_turn(text).id) for text in first_questions}
    stack.kill()
    stack.start()

    for text, last_response in last_responses.items():
        assert stack.client.responses.retrieve(last_response.id) == last_response
        send_turn("third question", last_response.id)
        turn_template = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
        prompt_turns = map(turn_template.format, [text, "second question", "third question"])
        assert engine.last_request.prompt == "Hello there.<|im_end|>\n".join(prompt_turns)
