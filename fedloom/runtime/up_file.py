"""The file in which a running `fedloom up` lists its servers, each address with its key, for the owner's commands."""

import contextlib
import fcntl
import json
import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from fedloom.core.environment import home


def up_file() -> Path:
    return home() / "up.json"


@contextlib.contextmanager
def listing(addresses: Mapping[str, str]) -> Iterator[None]:
    """List the servers that this process has started, by the names of their variables, for the length of the block."""
    descriptor, draft = tempfile.mkstemp(prefix="up.", dir=home())
    with os.fdopen(descriptor, "w") as file:
        json.dump({**addresses, "machine": socket.gethostname(), "process": os.getpid()}, file)
        file.flush()
        # The lock ends with this process, however that ends. A file that is left over, or a copy, has none.
        fcntl.flock(file, fcntl.LOCK_EX)
        Path(draft).replace(up_file())
        try:
            yield
        finally:
            up_file().unlink(missing_ok=True)


def started_by_up(variable: str) -> str | None:
    """The address, with its key, of a server that this home's running `fedloom up` has started."""
    return _read().get(variable)


def given_to_up(variable: str) -> str | None:
    """The address that the running `fedloom up` has from its environment. It may hold a password, so no file has it."""
    listed = _read()
    if "process" not in listed:
        return None
    try:
        return psutil.Process(listed["process"]).environ().get(variable)
    except psutil.Error:
        return None


def _read() -> dict[str, Any]:
    try:
        with up_file().open() as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid() or not _is_locked(file.fileno()):
                return {}
            listed: dict[str, Any] = json.load(file)
    except OSError:
        return {}
    # With the home on a network disk, the servers may be on another machine's loopback.
    return listed if listed["machine"] == socket.gethostname() else {}


def _is_locked(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
