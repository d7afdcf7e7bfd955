"""Dask's scheduler and worker without their HTTP servers, which ask for no login and which no setting turns off."""

from typing import Any

from distributed import Scheduler, Worker

import fedloom.runtime.dask.unix_sockets  # noqa: F401  # A worker that is spawned imports only its class.


class SchedulerWithoutHttp(Scheduler):
    """A scheduler that listens at its own address only."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        pass


class WorkerWithoutHttp(Worker):
    """A worker that listens at its own address only."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        pass
