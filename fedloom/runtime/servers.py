"""The servers that this process starts for itself. They are kept for its later runs, and end with it."""

import atexit
import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager

from fedloom.core.environment import home
from fedloom.runtime.dask.local_cluster import local_cluster
from fedloom.runtime.prefect.server import prefect_server
from fedloom.runtime.processes import ChildProcess


class _Kept:
    """Servers of one kind, by their settings. One that is idle is stopped when other settings are asked for."""

    def __init__(self) -> None:
        self._servers: dict[Hashable, ChildProcess] = {}
        self._users: Counter[Hashable] = Counter()
        self._lock = threading.Lock()
        atexit.register(self._stop, lambda settings: True)

    @contextlib.contextmanager
    def use(self, settings: Hashable, start: Callable[[], ChildProcess]) -> Iterator[ChildProcess]:
        with self._lock:
            self._stop(lambda each: not self._servers[each].is_running or (each != settings and not self._users[each]))
            if settings not in self._servers:
                self._servers[settings] = start()
            self._users[settings] += 1
            server = self._servers[settings]
        try:
            yield server
        finally:
            with self._lock:
                self._users[settings] -= 1

    def _stop(self, is_unwanted: Callable[[Hashable], bool]) -> None:
        for settings in list(filter(is_unwanted, self._servers)):
            self._servers.pop(settings).__exit__()


_prefect = _Kept()
_clusters = _Kept()
_last_workers: dict[str, int | None] = {}


def own_prefect_server() -> AbstractContextManager[ChildProcess]:
    return _prefect.use(home(), prefect_server)


def own_cluster(workers: int | None, device: str) -> AbstractContextManager[ChildProcess]:
    """A cluster of this many workers, by default as many as were last asked for."""
    workers = workers or _last_workers.get(device)
    _last_workers[device] = workers
    # Workers have the environment that they began with, and need S3's keys from it.
    keys = frozenset((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
    return _clusters.use((workers, device, home(), keys), lambda: local_cluster(workers, device))
