"""The ingress's HTTP server on real sockets, with a small application and timers that the tests advance."""

import asyncio
import contextlib
import http.client
import threading

import pytest
import uvloop
from starlette.responses import Response
from starlette.websockets import WebSocket
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.ports import find_free_port
from tests.support.raw_http import open_connection
from tests.support.raw_websocket import make_websocket_frame_header
from tests.support.waiting import DEFAULT_TIMEOUT_S, wait_until
from tokenbus.coordinator.memory_budget import MemoryBudget, Reservation
from tokenbus.ingress.http_protocol import HEAD_TIMEOUT_S, MAX_HEAD_BYTES, MAX_PIPELINED_REQUESTS
from tokenbus.ingress.request_body import UPLOAD_IDLE_TIMEOUT_S
from tokenbus.ingress.server import HttpServer
from tokenbus.ingress.stored_reads import MAX_LOADS_PER_TENANT, StoredReadMiddleware
from tokenbus.ingress.websocket_protocol import MAX_SMALL_FRAMES_PER_S
from tokenbus.ingress.write_monitor import WRITE_TIMEOUT_S, WRITE_TIMEOUT_UNDER_PRESSURE_S
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.settings import Settings

MIB = 2**20
LARGE_BODY = bytes(16 * MIB)  # Larger than the kernel's socket buffers.
LARGE_PATH = "/v1/conversations/large"
WAITING_PATH = "/v1/conversations/waiting"
HEAD_START = b"GET / HTTP/1.1\r\nhost: localhost\r\n"


class ServerThread:
    def __init__(self):
        self.port = find_free_port()
        self.budget = MemoryBudget(per_stream_bytes=MIB, total_bytes=30 * MIB)
        self.waiting_count = 0
        self.loop = uvloop.new_event_loop()
        self._http_app = StoredReadMiddleware(self._serve_http, self.budget)
        self.http_server = HttpServer(self._serve_request, Settings(port=self.port), self.budget)
        self.http_server.config.interface = "asgi3"
        self.thread = threading.Thread(target=self.loop.run_until_complete, args=[self.http_server.serve()])

    @property
    def used_bytes(self):
        return self.budget._used_bytes

    def advance_timers(self, elapsed_s):
        async def advance():
            self.http_server.advance_timers(elapsed_s)

        asyncio.run_coroutine_threadsafe(advance(), self.loop).result(DEFAULT_TIMEOUT_S)

    def send(self, data):
        """Return a new connection on which `data` has been sent, or as much as the server accepted."""
        connection = open_connection(self.port)
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
        return connection

    def connect_websocket(self):
        return connect(f"ws://127.0.0.1:{self.port}/", proxy=None, close_timeout=0)

    async def _serve_request(self, scope, receive, send):
        if scope["type"] == "http":
            await self._http_app(scope | {"tenant": scope["query_string"]}, receive, send)
            return
        socket = WebSocket(scope, receive, send)
        await socket.accept()
        async for message in socket.iter_bytes():
            await socket.send_bytes(b"%d" % len(message))

    async def _serve_http(self, scope, receive, send):
        if scope["path"] == WAITING_PATH:
            self.waiting_count += 1
            while (await receive())["type"] != "http.disconnect":
                pass
            self.waiting_count -= 1
        body = LARGE_BODY if scope["path"] == LARGE_PATH else b"{}"
        await Response(body, media_type="application/json")(scope, receive, send)


@pytest.fixture(scope="module")
def shared_server():
    server = ServerThread()
    server.thread.start()
    wait_until(lambda: server.http_server.started, "the server to listen")
    yield server
    server.http_server.should_exit = True
    server.http_server.force_exit = True
    server.thread.join()
    server.loop.close()


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until(lambda: shared_server.used_bytes == shared_server.waiting_count == 0, "all resources to be released")


def make_request(path="/", method="GET", body=b""):
    return f"{method} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body


def read_head(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(MIB), b""))


def read_close_code(websocket):
    with pytest.raises(ConnectionClosed) as error:
        websocket.recv(DEFAULT_TIMEOUT_S)
    return error.value.rcvd.code


@pytest.mark.parametrize(
    ("data", "expected_status"),
    [
        (HEAD_START + b"x: " + b"a" * MAX_HEAD_BYTES, 431),
        (HEAD_START + b"x: " + b"a" * MAX_HEAD_BYTES + b"\r\n\r\n", 431),
        (HEAD_START + b"x:\r\n" * 200, 431),
        (HEAD_START + b"x:\r\n" * 200 + b"\r\n", 431),
        (b"GET /" + b"a" * MAX_HEAD_BYTES, 431),
        (b"\r\n" * MAX_HEAD_BYTES, 431),
        (
            f"POST {WAITING_PATH} HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: ".encode()
            + b"a" * MIB,
            431,
        ),
        (b"\x00\x01", 400),
    ],
    ids=["header", "complete header", "headers", "complete headers", "url", "empty lines", "trailer", "not HTTP"],
)
def test_oversized_or_invalid_head_is_rejected_with_request_id(server, data, expected_status):
    with server.send(data) as connection, read_head(connection) as response:
        assert response.status == expected_status
        assert response.headers["x-tokenbus-error-code"]
        assert response.headers["x-request-id"] == response.headers["request-id"] is not None


def test_large_head_within_limit_is_served_without_keep_alive(server):
    request = make_request(method="POST", body=bytes(2 * MAX_HEAD_BYTES))
    with server.send(request.replace(b"host:", b"x: " + b"a" * 60_000 + b"\r\nhost:")) as connection:
        response = read_head(connection)
        assert (response.status, response.headers["connection"]) == (200, "close")


def test_connection_is_reusable_after_unread_body_is_discarded(server):
    request = make_request(method="POST", body=bytes(4 * MIB))
    with server.send(request) as connection:
        assert read_head(connection).read() == b"{}"
        connection.sendall(request)
        assert read_head(connection).status == 200


def test_slow_head_times_out_but_running_request_and_idle_connection_do_not(server):
    with (
        server.send(HEAD_START) as slow_connection,
        server.send(b"") as silent_connection,
        server.send(make_request(WAITING_PATH)),
        server.send(make_request()) as idle_connection,
    ):
        read_head(idle_connection).read()
        server.advance_timers(HEAD_TIMEOUT_S - 1)
        slow_connection.sendall(b"x")
        server.advance_timers(1)
        assert read_head(slow_connection).status == 408
        assert read_to_end(silent_connection) == b""
        idle_connection.sendall(make_request())
        assert read_head(idle_connection).status == 200
        assert server.waiting_count == 1


@pytest.mark.parametrize(
    "pipelined_data",
    [make_request(), make_request() * 1000, make_request(method="POST", body=bytes(MIB)), b"\x00"],
    ids=["one request", "many requests", "large body", "not HTTP"],
)
def test_disconnect_after_pipelined_data_reaches_running_request(server, pipelined_data):
    with server.send(make_request(WAITING_PATH)) as connection:
        wait_until(lambda: server.waiting_count == 1, "the request to start")
        connection.sendall(pipelined_data)
    wait_until(lambda: server.waiting_count == 0, "the request to end")


def test_pipelined_requests_are_answered_up_to_the_limit(server):
    with server.send(make_request() * MAX_PIPELINED_REQUESTS + HEAD_START + b"connection: close\r\n\r\n") as connection:
        assert read_to_end(connection).count(b"200 OK") == MAX_PIPELINED_REQUESTS + 1
    with server.send(make_request() * 1000) as connection:
        assert b"connection: close" in read_to_end(connection)


def test_unread_response_is_charged_until_its_write_times_out(server):
    with server.send(make_request(LARGE_PATH)):
        wait_until(lambda: 10 * MIB < server.used_bytes <= len(LARGE_BODY), "the response to be charged")
        for _ in range(3):
            server.advance_timers(WRITE_TIMEOUT_UNDER_PRESSURE_S)
        assert server.used_bytes
        server.advance_timers(WRITE_TIMEOUT_S)
        wait_until(lambda: not server.used_bytes, "the connection to be aborted")


def test_unread_response_times_out_sooner_once_it_causes_a_rejection(server):
    with server.send(make_request(LARGE_PATH)):
        wait_until(lambda: 10 * MIB < server.used_bytes <= len(LARGE_BODY), "the response to be charged")
        for path, expected_status in [("/v1/conversations/small", 200), (LARGE_PATH, 429)]:
            server.advance_timers(WRITE_TIMEOUT_UNDER_PRESSURE_S)
            with server.send(make_request(path)) as connection:
                assert read_head(connection).status == expected_status
        server.advance_timers(WRITE_TIMEOUT_UNDER_PRESSURE_S)
        wait_until(lambda: not server.used_bytes, "the connection to be aborted")


def test_concurrent_loads_are_limited_per_tenant(server):
    with contextlib.ExitStack() as connections:
        for _ in range(MAX_LOADS_PER_TENANT + 2):
            connections.enter_context(server.send(make_request(f"{WAITING_PATH}?first")))
        with server.send(make_request("/v1/conversations/small?second")) as connection:
            assert read_head(connection).status == 200
        assert server.waiting_count == MAX_LOADS_PER_TENANT


@pytest.mark.parametrize("is_fragmented", [False, True])
def test_incomplete_websocket_message_is_charged_until_it_times_out(server, is_fragmented):
    header = make_websocket_frame_header(MIB, is_final=False) if is_fragmented else make_websocket_frame_header(2 * MIB)
    with server.connect_websocket() as websocket, server.connect_websocket() as rejected_websocket:
        assert websocket.response.headers["x-request-id"] == websocket.response.headers["request-id"]
        websocket.socket.sendall(header + bytes(MIB))
        wait_until(lambda: server.used_bytes == MIB, "the message to be charged")
        with Reservation(server.budget) as reservation:
            reservation.set_size(server.budget.total_bytes)
            rejected_websocket.socket.sendall(header + bytes(1000))
            assert read_close_code(rejected_websocket) == 1013
        server.advance_timers(UPLOAD_IDLE_TIMEOUT_S)
        assert read_close_code(websocket) == 1008


def test_fragmented_websocket_message_is_delivered_and_released(server):
    with server.connect_websocket() as websocket:
        websocket.send([bytes(1024)] * 3000)
        assert websocket.recv(DEFAULT_TIMEOUT_S) == b"3072000"
        assert server.used_bytes == 0


def test_flood_of_empty_websocket_frames_closes_the_connection(server):
    empty_pong = bytes([0x8A, 0x80, 0, 0, 0, 0])
    with server.connect_websocket() as websocket:
        websocket.socket.sendall(empty_pong * (MAX_SMALL_FRAMES_PER_S + 1))
        assert read_close_code(websocket) == 1008


def test_large_reservations_leave_memory_for_small_ones():
    budget = MemoryBudget(per_stream_bytes=MIB, total_bytes=10 * MIB)
    Reservation(budget).grow(8 * MIB)
    Reservation(budget).grow(1000)
    for size, expected_status in [(MIB, 429), (9 * MIB, 413)]:
        with pytest.raises(ApiError) as error:
            Reservation(budget).grow(size)
        assert error.value.info.status == expected_status
