"""Calls that go straight to a worker on this machine, over a Unix socket, past Dask's scheduler and its event loops.

A round of a small model is some ten milliseconds of arithmetic, and the way through the scheduler costs more than
that. A large model would be copied several times on that way; here it goes in a file, which all the workers map.
A direct call has none of Dask's safety, so one that fails is made again as a task, with a warning.
"""

import contextlib
import itertools
import logging
import pickle
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any, Generic, TypeVar

from distributed import Client, Worker
from distributed.protocol.pickle import dumps

import fedloom.runtime.dask.unix_sockets  # noqa: F401  # Our own workers have such addresses.
from fedloom.core.caching import cached_property
from fedloom.core.large_arrays import Parcel, temporary_folder
from fedloom.runtime.addresses import UNIX

T = TypeVar("T")
log = logging.getLogger(__name__)

_DIAL_S = 2.0
"""Left to itself, Dask would dial a dead worker's port for a minute."""
_HUNG_UP = EOFError, OSError, pickle.UnpicklingError


def is_local(worker: str) -> bool:
    """Whether a worker is on this machine. Elsewhere a firewall may let only the scheduler reach it."""
    return worker.startswith(UNIX) or worker.partition("://")[2].startswith("127.")


class DirectCall(Generic[T]):
    """The handle of a call that is under way."""

    def __init__(self, reply: futures.Future[T], as_task: Callable[[], T]) -> None:
        self._reply = reply
        self._as_task = as_task

    def done(self) -> bool:
        return self._reply.done()

    def result(self) -> T:
        self._reply.exception()  # It waits here, since in Python 3.11 all calls share the cached property's lock.
        return self._result

    @cached_property
    def _result(self) -> T:
        error = self._reply.exception()
        if error:
            result = self._as_task()  # If the error was the function's own, this raises it.
            log.warning("A direct call to a worker failed, and was repeated through Dask's scheduler: %r", error)
            return result
        return self._reply.result()


_Waiting = dict[int, tuple[futures.Future[Any], object]]
"""By number, each call's reply to come and the call itself, whose arrays the worker reads from their files."""


class Connection:
    """The driver's end of a socket to one worker."""

    def __init__(self, client: Client, worker: str) -> None:
        """Connect. If that fails, as it does to another user's worker, the connection is not open."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._numbers = itertools.count()
        self._waiting: _Waiting = {}
        self._reader = threading.Thread(target=_read_replies, args=[self._socket, self._waiting], daemon=True)
        self._hang_up = weakref.finalize(self, _hang_up, self._socket)
        try:
            self._socket.connect(client.sync(_ask_to_listen, client, worker, callback_timeout=_DIAL_S))
        except Exception as error:
            self._socket.close()
            log.info("Calls to the worker %s go through Dask's scheduler: %r", worker, error)
        else:
            self._reader.start()

    @property
    def is_open(self) -> bool:
        return self._hang_up.alive and self._reader.is_alive()

    def start(self, call: Callable[[Any], T], key: str) -> futures.Future[T]:
        """Start `call(the value that the worker holds under this key)`. Call it from one thread at a time."""
        number = next(self._numbers)
        reply = futures.Future[T]()
        folder = temporary_folder()
        request = pickle.dumps((number, Parcel.of(call, folder), key, folder), protocol=5)
        self._waiting[number] = reply, call
        try:
            self._socket.sendall(request)
        except BaseException as error:
            self._hang_up()  # Half a request would garble the next.
            if not isinstance(error, OSError):
                raise
            _fail(reply, error)
        return reply

    def cancel(self) -> None:
        """Give up the calls under way, and close."""
        for reply, _ in list(self._waiting.values()):
            reply.cancel()
        self._hang_up()


def _read_replies(connection: socket.socket, waiting: _Waiting) -> None:
    try:
        with contextlib.suppress(*_HUNG_UP), connection, connection.makefile("rb") as file:
            while True:
                _deliver(waiting, *pickle.load(file))
    finally:
        for reply, _ in list(waiting.values()):
            _fail(reply, ConnectionError("The worker has hung up."))


def _deliver(waiting: _Waiting, number: int, outcome: Parcel[Any] | str) -> None:
    reply, _ = waiting.pop(number)
    try:
        if isinstance(outcome, str):
            raise RuntimeError(outcome)
        reply.set_result(outcome.open())  # At once, so that a result which nobody asks for leaves no file behind.
    except Exception as error:
        _fail(reply, error)


def _fail(reply: futures.Future[Any], error: Exception) -> None:
    with contextlib.suppress(futures.InvalidStateError):  # It was cancelled, or has failed already.
        reply.set_exception(error)


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


async def _ask_to_listen(client: Client, worker: str) -> str:
    reply = await client.rpc(worker).run(function=pickle.dumps(_listen))
    if reply["status"] != "OK":
        raise OSError(reply["exception_text"])
    return str(reply["result"])


def _listen(dask_worker: Worker) -> str:
    """On a worker: wait for one driver at a new socket, which only this user can reach, and return its path."""
    folder = tempfile.TemporaryDirectory()
    path = f"{folder.name}/s"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    listener.settimeout(10 * _DIAL_S)

    def accept_and_serve() -> None:
        with contextlib.suppress(*_HUNG_UP, RuntimeError):  # The last is from a worker that is closing.
            with folder, listener:
                connection, _ = listener.accept()
            with connection, connection.makefile("rb") as file:
                while True:
                    dask_worker.executor.submit(answer, connection, *pickle.load(file))

    def answer(connection: socket.socket, number: int, call: Parcel[Any], key: str, where: Path) -> None:
        try:
            reply = pickle.dumps((number, Parcel.of(call.open()(dask_worker.data[key]), where, dumps)), protocol=5)
        except BaseException as error:
            reply = pickle.dumps((number, repr(error)))
        with sending, contextlib.suppress(OSError):
            connection.sendall(reply)

    sending = threading.Lock()
    threading.Thread(target=accept_and_serve, daemon=True).start()
    return path
