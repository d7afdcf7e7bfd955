"""A lease: a lock that lets one process at a time own a run or a sweep, among machines that share only the store.

Taking it creates the next numbered file, which only one process can. The holder rewrites that file as a heartbeat.
"""

import contextlib
import json
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Self

import psutil

from fedloom.core.errors import DiskFull, InputError, RunError
from fedloom.storage.store import Store

_MISSED_HEARTBEATS = 6
_POLLS_PER_HEARTBEAT = 5


class LeaseHeld(InputError):
    """Another process has the lease."""


class LeaseLost(RunError):
    """Another process has taken over the lease."""


class Lease:
    """A lock on a folder of the store, which is held within `with`, and renewed from a thread."""

    def __init__(self, folder: Store, what: str, heartbeat_s: float = 5.0) -> None:
        self._folder = folder / "lease"
        self._what = what
        self._heartbeat_s = heartbeat_s
        self._released = threading.Event()
        self._has_tried_to_release = threading.Event()
        self._token = uuid.uuid4().hex

    def __enter__(self) -> Self:
        last = self._last()
        holder = self._holder_of(last)
        if holder:
            raise LeaseHeld(f"{self._what} is in use by {holder}. Wait for it to end, or stop it.")
        self._number = last + 1
        if not self._folder.create(_name(self._number), self._entry(beat=0)):
            raise LeaseHeld(f"{self._what} has just been taken up by another process.")
        threading.Thread(target=self._hold, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._has_tried_to_release.wait(self._heartbeat_s)

    def holder(self) -> str | None:
        """The process that has the lease, if any. For one on another machine this takes up to six heartbeats."""
        return self._holder_of(self._last())

    def check(self) -> None:
        """Raise if the lease was lost. Call before writing: a holder that was cut off may have been taken for dead."""
        if self._last() != self._number:
            raise LeaseLost(f"{self._what} was taken over by another process, so this one stops.")

    def _last(self) -> int:
        """The number of the latest lease, or 0 if nobody has taken one yet."""
        return max(map(int, self._folder.names()), default=0)

    def _holder_of(self, number: int) -> str | None:
        if not number:
            return None
        entry = self._read(number)
        if entry["beat"] is None:
            return None
        is_here = entry["machine"] == machine()
        is_alive = _is_running(entry) if is_here else self._has_heartbeat(number, entry["beat"])
        return f"process {entry['pid']} on {entry['host']}" if is_alive else None

    def _read(self, number: int) -> Any:
        return json.loads(self._folder.read(_name(number)))

    def _has_heartbeat(self, number: int, last_beat: int) -> bool:
        # Watching for a change needs no agreement between the machines' clocks.
        # And counting polls, not seconds, leaves out an outage of the store, when nobody could beat.
        for _ in range(_MISSED_HEARTBEATS * _POLLS_PER_HEARTBEAT):
            time.sleep(self._heartbeat_s / _POLLS_PER_HEARTBEAT)
            beat = self._read(number)["beat"]
            if beat != last_beat:
                return beat is not None
        return False

    def _hold(self) -> None:
        beat = 0
        while not self._released.wait(self._heartbeat_s):
            beat += 1
            self._write(beat)
        # A notebook lives on after a full disk has ended its run, and would seem to hold the lease for ever.
        while isinstance(self._write(beat=None), DiskFull):
            self._has_tried_to_release.set()
            time.sleep(self._heartbeat_s / _POLLS_PER_HEARTBEAT)
        self._has_tried_to_release.set()

    def _write(self, beat: int | None) -> Exception | None:
        """Rewrite our file, and return any error. The holder's own writes will report a store that has failed."""
        try:
            self._folder.write(_name(self._number), self._entry(beat))
        except (OSError, InputError, RunError) as error:
            return error
        return None

    def _entry(self, beat: int | None) -> bytes:
        """The content of the lease's file. A beat of None means that it was released."""
        me = psutil.Process()
        process = {"host": socket.gethostname(), "machine": machine(), "pid": me.pid, "born": me.create_time()}
        return json.dumps({**process, "token": self._token, "beat": beat}).encode()


def _name(number: int) -> str:
    return f"{number:09}"


def machine() -> str:
    """A name for the space in which process ids are unique. Containers and cloned machines may share a host name."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return " ".join(parts)


def _is_running(entry: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(entry["pid"])
        is_same_process = abs(process.create_time() - entry["born"]) < 2
        return bool(is_same_process and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:  # another user's process, on macOS
        return True
