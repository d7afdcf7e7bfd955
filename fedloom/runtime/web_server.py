"""Serving a web app to its owner, on loopback."""

import contextlib
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager

import uvicorn
from starlette.types import ASGIApp

from fedloom.runtime.guard import Guard
from fedloom.runtime.keys import new_address


def serve_guarded(
    app: ASGIApp,
    listener: socket.socket,
    ready: Callable[[str], object],
    while_starting: AbstractContextManager[object] | None = None,
) -> None:
    """Serve for ever. Once the app has started, `ready` is called with the server's address, which has its key."""
    address = new_address(listener.getsockname()[1])

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with while_starting or contextlib.nullcontext():
                await super().startup(sockets)
            if self.started:
                ready(address)

    # At a lower level, the log would have the links with their keys.
    Server(uvicorn.Config(Guard(app, address), log_level="warning")).run([listener])
