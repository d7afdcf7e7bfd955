"""Dask's scheduler and worker, without parts that no setting turns off. Their HTTP servers would ask for no login."""

from typing import Any

from distributed import Scheduler, Worker
from distributed.spans import SpansSchedulerExtension

import fedloom.runtime.dask.unix_sockets  # noqa: F401  # A worker that is spawned imports only its class.


class SchedulerWithoutHttp(Scheduler):
    """A scheduler that listens at its own address only."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        pass


class WorkerWithoutHttp(Worker):
    """A worker that listens at its own address only."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        pass


class NoSpans(SpansSchedulerExtension):
    """Dask's spans, switched off: they keep a record of every task ever run."""

    def observe_tasks(self, *_: Any, **__: Any) -> dict[Any, Any]:
        return {}

    def heartbeat(self, *_: Any, **__: Any) -> None:
        pass
