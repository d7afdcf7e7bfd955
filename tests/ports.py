"""Ports for servers that tests start late, or stop and start again."""

import contextlib
import os
import socket

# Below those that the system hands out, and apart from the other pytest workers'.
_FIRST = 20_000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_unused = iter(range(_FIRST, _FIRST + 500))


def free_port():
    for port in _unused:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError(f"No port is left of the 500 from {_FIRST}.")
