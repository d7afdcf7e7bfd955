"""Turns at a file or a folder, such as a SQLite database, for machines that share a disk.

On a network disk, file locks may hold only within one machine. So whoever uses the file first puts a flag beside it,
and then looks for those of other machines. Of two that do so at once, at least one sees the other and steps back.
The processes of one machine share a turn, and leave the rest to file locks.
"""

import contextlib
import errno
import hashlib
import logging
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from fedloom.core.errors import RunError
from fedloom.storage.lease import machine

log = logging.getLogger(__name__)

_HEARTBEAT_S = 1.0
_DEAD_AFTER_S = 30.0
_ANNOUNCE_AFTER_S = 10.0
_SHORTEST_PAUSE_S = 0.01
_jitter = random.SystemRandom()  # The global generator is the user's.


class InUse(RunError):
    """Another machine has kept its turn for longer than we would wait."""


class _Flag(NamedTuple):
    """An empty file that says who is using a path. Its time of change is the heartbeat."""

    path: str
    host: str
    machine: str
    pid: str
    token: str

    @property
    def name(self) -> str:
        return "." + "@".join(self)


@contextlib.contextmanager
def turn_at(path: Path, patience_s: float, on_loss: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Keep other machines from this path, for reading too. Raises InUse if a live one outlasts our patience.

    `on_loss` is called from a thread if this process was silent for so long that another took it for dead.
    """
    flag = _wait_for_turn(path, patience_s)
    if flag is None:
        yield
        return
    ended = threading.Event()
    try:
        threading.Thread(target=_send_heartbeats, args=[flag, ended, on_loss], daemon=True).start()
        yield
    finally:
        ended.set()
        flag.unlink(missing_ok=True)
        # Other machines would need half a minute to tell that these are dead.
        for other in _flags(path):
            if other.machine == _this_machine() and not psutil.pid_exists(int(other.pid)):
                with contextlib.suppress(OSError):
                    path.with_name(other.name).unlink()


def _wait_for_turn(path: Path, patience_s: float) -> Path | None:
    """Wait for this machine's turn, and return our flag. It is None if nothing can be written there anyway."""
    heartbeats: dict[_Flag, tuple[int, float]] = {}
    # The sum of our pauses leaves out an outage of the disk, when nobody could beat.
    waited_s = 0.0
    has_announced = False
    while True:
        try:
            flag, rivals = _try_for_turn(path)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT):
                return None
            raise
        if not rivals:
            return flag
        holder = _living(path, rivals, heartbeats, waited_s)
        if holder:
            message = f"{path} is in use by process {holder.pid} on {holder.host}"
            if waited_s >= patience_s:
                raise InUse(message)
            if waited_s >= _ANNOUNCE_AFTER_S and not has_announced:
                has_announced = True
                log.warning("%s. Waiting for it, for up to %g s.", message, patience_s)
        longest_s = min(max(waited_s, _SHORTEST_PAUSE_S), _HEARTBEAT_S)
        pause_s = _jitter.uniform(0, longest_s)
        time.sleep(pause_s)
        waited_s += pause_s


def _try_for_turn(path: Path) -> tuple[Path, list[_Flag]]:
    """Put up our flag, and return it with those of other machines. If there are any, ours is taken down again."""
    ours = _Flag(path.name, socket.gethostname(), _this_machine(), str(os.getpid()), uuid.uuid4().hex[:8])
    flag = path.with_name(ours.name)
    with contextlib.ExitStack() as stepping_back:
        # Changing the folder also makes NFS drop its cached listing.
        flag.touch(exist_ok=False)
        stepping_back.callback(flag.unlink, missing_ok=True)
        rivals = [other for other in _flags(path) if other.machine != ours.machine]
        if not rivals:
            stepping_back.pop_all()
    return flag, rivals


def _living(path: Path, rivals: list[_Flag], heartbeats: dict[_Flag, tuple[int, float]], now_s: float) -> _Flag | None:
    """A rival whose heart has beaten since we last looked, if any. The flags of the long silent are removed.

    Watching for a change needs no agreement between the machines' clocks.
    """
    living = None
    for rival in rivals:
        file = path.with_name(rival.name)
        try:
            # Only opening a file makes NFS ask for its time anew.
            with contextlib.suppress(PermissionError):
                file.open("rb").close()
            beat = file.stat().st_mtime_ns
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                continue
            raise
        last_beat, since_s = heartbeats.setdefault(rival, (beat, now_s))
        if beat != last_beat:
            heartbeats[rival] = beat, now_s
            living = rival
        elif now_s - since_s > _DEAD_AFTER_S:
            file.unlink(missing_ok=True)
    return living


def _flags(path: Path) -> list[_Flag]:
    """The flags that lie beside a path, of all machines."""
    prefix = f".{path.name}@"
    try:
        names = [file.name for file in path.parent.iterdir()]
    except FileNotFoundError:
        return []
    fields = [name.removeprefix(prefix).split("@") for name in names if name.startswith(prefix)]
    return [_Flag(path.name, *each) for each in fields if len(each) == len(_Flag._fields) - 1]


def _this_machine() -> str:
    return hashlib.sha256(machine().encode()).hexdigest()[:12]


def _send_heartbeats(flag: Path, ended: threading.Event, on_loss: Callable[[], object]) -> None:
    while not ended.wait(_HEARTBEAT_S):
        try:
            os.utime(flag)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE) and not ended.is_set():
                on_loss()
                return
