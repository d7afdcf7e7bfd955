"""One process at a time on a named thing, among machines that share only the store.

Taking a lease creates the next numbered file, which only one of any racers can. Its holder keeps rewriting it.
"""

import contextlib
import json
import socket
import threading
import time
from typing import Any, Self

import psutil

from fedloom.errors import InputError, RunError
from fedloom.store import Store


class LeaseHeld(InputError):
    pass


class Lease:
    def __init__(self, folder: Store, what: str, heartbeat_s: float = 5.0) -> None:
        self._folder, self._what, self._heartbeat_s = folder / "lease", what, heartbeat_s
        self._released = threading.Event()

    def __enter__(self) -> Self:
        if holder := self.holder():
            raise LeaseHeld(f"{self._what} is in use by {holder}. Wait for it to end, or stop it.")
        self._name = f"{self._seen + 1:09}"
        if not self._folder.create(self._name, _entry(beat=0)):
            raise LeaseHeld(f"{self._what} has just been taken up by another process.")
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join(self._heartbeat_s)

    def holder(self) -> str | None:
        """Who has it now. To tell whether another machine still does takes up to six heartbeats."""
        self._seen = max(map(int, self._folder.names()), default=0)
        if not self._seen or (entry := self._read())["beat"] is None:
            return None
        is_alive = _runs_here(entry) if entry["host"] == socket.gethostname() else self._is_beating(entry)
        return f"process {entry['pid']} on {entry['host']}" if is_alive else None

    def check(self) -> None:
        """Call before writing: a holder that was cut off for long may have been taken for dead."""
        if self._folder.names()[-1] != self._name:
            raise LeaseLost(f"{self._what} was taken over by another process, so this one stops.")

    def _read(self) -> Any:
        return json.loads(self._folder.read(f"{self._seen:09}"))

    def _is_beating(self, entry: dict[str, Any]) -> bool:
        # Watching for a change needs no agreement between the machines' clocks.
        for _ in range(30):
            time.sleep(self._heartbeat_s / 5)
            if (beat := self._read()["beat"]) != entry["beat"]:
                return beat is not None
        return False

    def _beat(self) -> None:
        beat: int | None = 0
        while beat is not None:
            beat = None if self._released.wait(self._heartbeat_s) else beat + 1
            # The holder's own writes will report a store that has failed.
            with contextlib.suppress(OSError, RunError):
                self._folder.write(self._name, _entry(beat))


class LeaseLost(RunError):
    pass


def _entry(beat: int | None) -> bytes:
    """A beat of None means released."""
    me = psutil.Process()
    return json.dumps({"host": socket.gethostname(), "pid": me.pid, "born": me.create_time(), "beat": beat}).encode()


def _runs_here(entry: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(entry["pid"])
        return bool(abs(process.create_time() - entry["born"]) < 2 and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
