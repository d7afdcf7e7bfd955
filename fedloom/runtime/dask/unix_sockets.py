"""Dask over Unix sockets in a private folder, which neither another account nor a web page can reach.

An address is `unix://FOLDER:NUMBER`, since Dask takes every address for a host and a port. Importing this module
makes the scheme known to Dask.
"""

import contextlib
import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distributed.comm.addressing import parse_host_port
from distributed.comm.core import BaseListener, CommClosedError, Connector, FatalCommClosedError
from distributed.comm.registry import Backend, backends
from distributed.comm.tcp import MAX_BUFFER_SIZE, TCP
from tornado.ioloop import IOLoop
from tornado.iostream import IOStream
from tornado.netutil import add_accept_handler, bind_unix_socket

from fedloom.runtime.addresses import UNIX, socket_file

_BUFFER_BYTES = 2**22


class _Socket(socket.socket):
    """A Unix socket that Dask can take for a TCP socket."""

    def setsockopt(self, level: int, *arguments: Any) -> None:
        if level != socket.IPPROTO_TCP:
            super().setsockopt(level, *arguments)


def _stream(connection: socket.socket) -> IOStream:
    # The system grants what it can. A small buffer costs a turn of the event loop for each part of a large array.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return IOStream(_Socket(fileno=connection.detach()), max_buffer_size=int(MAX_BUFFER_SIZE))


class _Connector(Connector):
    async def connect(self, address: str, deserialize: bool = True, **_: Any) -> TCP:
        peer = UNIX + address
        file = socket_file(peer)
        # Once a cluster has ended, anyone can make a folder of its name. Dask would unpickle what they send.
        if not file.parent.exists() or file.parent.lstat().st_uid != os.geteuid():
            raise FatalCommClosedError("The cluster has ended, or is another account's.")
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(str(file))  # This never waits: it succeeds or fails at once, and Dask tries again.
            return TCP(_stream(connection), peer, peer, deserialize)


class _Listener(BaseListener):
    prefix = UNIX

    def __init__(
        self, address: str, handle: Callable[[TCP], Any], deserialize: bool, allow_offload: bool = True, **_: Any
    ) -> None:
        super().__init__()
        folder, number = parse_host_port(address, 0)
        self._address = f"{UNIX}{folder}:{number or 1 + secrets.randbelow(10**9)}"
        self._handle = handle
        self._deserialize = deserialize
        self._allow_offload = allow_offload
        self._until_stopped = contextlib.ExitStack()

    @property
    def listen_address(self) -> str:
        return self._address

    @property
    def contact_address(self) -> str:
        return self._address

    async def start(self) -> None:
        file = socket_file(self._address)
        listener = self._until_stopped.enter_context(bind_unix_socket(str(file), backlog=socket.SOMAXCONN))
        self._until_stopped.callback(Path.unlink, file, missing_ok=True)
        self._until_stopped.callback(add_accept_handler(listener, self._accept))

    def stop(self) -> None:
        self._until_stopped.close()

    def _accept(self, connection: socket.socket, _: object) -> None:
        comm = TCP(_stream(connection), self._address, self._address, self._deserialize)
        comm.allow_offload = self._allow_offload
        IOLoop.current().add_callback(self._serve, comm)

    async def _serve(self, comm: TCP) -> None:
        try:
            await self.on_connection(comm)
        except CommClosedError:
            return
        await self._handle(comm)


class UnixBackend(Backend):
    """The scheme unix://, in the form in which Dask registers one."""

    def get_connector(self) -> Connector:
        return _Connector()

    def get_listener(self, loc: str, handle_comm: Any, deserialize: bool, **connection_args: Any) -> BaseListener:
        return _Listener(loc, handle_comm, deserialize, **connection_args)

    def get_address_host(self, loc: str) -> str:
        return parse_host_port(loc)[0]

    def get_address_host_port(self, loc: str) -> tuple[str, int]:
        return parse_host_port(loc)

    def resolve_address(self, loc: str) -> str:
        return loc

    def get_local_address_for(self, loc: str) -> str:
        return self.get_address_host(loc)


backends[UNIX.removesuffix("://")] = UnixBackend()
