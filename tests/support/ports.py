"""Allocates loopback ports for servers that must restart on the same port."""

import itertools
import os
import random
import socket

# Below the ephemeral port range, with a separate subrange for each xdist worker.
_FIRST_PORT = 12_000
_PORTS_PER_WORKER = 2_000
_MAX_WORKERS = 10
_range_start = _FIRST_PORT + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % _MAX_WORKERS * _PORTS_PER_WORKER
_offsets = itertools.count(random.randrange(_PORTS_PER_WORKER))


def find_free_port() -> int:
    while True:
        port = _range_start + next(_offsets) % _PORTS_PER_WORKER
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
