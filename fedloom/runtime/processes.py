"""Child processes that end with their parent, even if it is killed, and that its Ctrl-C does not reach."""

import contextlib
import json
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

from fedloom.core.environment import writable_home
from fedloom.core.errors import RunError, require_room

Ready = Callable[[Any], object]
"""What a child calls once it is ready, with a JSON value for its parent, such as its address."""

_LARGEST_LOG = 2**24


class ChildProcess:
    """A process that calls `target(ready, *arguments)`, where `target` is a `module:function`.

    Making one returns at once. Its output goes to a log in the home. Every account can read its arguments, so a secret
    belongs in `env`.
    """

    def __init__(self, name: str, target: str, *arguments: object, env: Mapping[str, str] = {}) -> None:
        self.name = name
        self.log = writable_home() / "logs" / f"{name.lower()}.log"
        self.afterwards = contextlib.ExitStack()
        """What to undo once the child has ended."""
        self.log.parent.mkdir(exist_ok=True)
        has_room = self.log.exists() and self.log.stat().st_size < _LARGEST_LOG
        ours, theirs = os.pipe()
        with self.log.open("ab" if has_room else "wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, target, str(theirs), json.dumps(arguments)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1", **env},
                pass_fds=[theirs],
                start_new_session=True,
            )
        os.close(theirs)
        self._pipe = os.fdopen(ours)
        self._message = ""
        self._reading = threading.Lock()

    def wait_until_ready(self) -> Any:
        """Return the value that the child gave to `ready`."""
        with self._reading:
            while not self._message:
                self.check()
                self._message = self._pipe.readline()
        return json.loads(self._message)

    def check(self) -> None:
        """Raise RunError if the child has ended."""
        if not self.is_running:
            require_room(self.log.parent)  # On a full disk, the child cannot even log why.
            raise RunError(f"{self.name} has stopped. Its log is {self.log}.")

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self._pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.afterwards.close()


def _main(target: str, pipe: str, arguments: str) -> None:
    scratch = tempfile.mkdtemp(prefix="fedloom-")
    tempfile.tempdir = scratch

    def exit_with_parent() -> None:
        # Not sys.stdin, whose lock a forked child would inherit, held.
        while os.read(0, 1):
            pass
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    def ready(value: object) -> None:
        os.write(int(pipe), f"{json.dumps(value)}\n".encode())

    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        pkgutil.resolve_name(target)(ready, *json.loads(arguments))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
