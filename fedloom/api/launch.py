"""Calling a flow from any program: a command, a script, a thread or a notebook."""

import asyncio
import contextlib
import gc
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from fedloom.api.console import show_warnings
from fedloom.api.progress import Display
from fedloom.core.environment import writable_home
from fedloom.core.errors import InputError, blaming_full_disk, require_room
from fedloom.runtime.runtime import open_runtime
from fedloom.storage.store import Store


@dataclass(frozen=True)
class Resources:
    """The workers, the device and the store that a run uses. None of them changes the result."""

    workers: int | None
    device: str
    store: Store
    worker_log_level: int = logging.WARNING

    @classmethod
    def of(cls, workers: int | None, device: str | None, store: str | os.PathLike[str] | None) -> Self:
        """The resources that a public function's arguments ask for, with the defaults of the command's flags."""
        if workers is not None and (not isinstance(workers, int) or workers < 1):
            raise InputError(f"workers must be a whole number of at least 1, not {workers!r}.")
        device = device or os.environ.get("FEDLOOM_DEVICE") or "cpu"
        return cls(workers, device, Store.at(store))


@contextlib.contextmanager
def ready_for_flows(resources: Resources, display: Display) -> Iterator[None]:
    """Connect to the servers, and show progress. Import a flow only inside, once Prefect has its settings."""
    show_warnings()
    home = writable_home()
    require_room(home)
    runtime = open_runtime(resources.workers, resources.device, resources.store, display, resources.worker_log_level)
    with _outside_event_loop(), blaming_full_disk(home), display, runtime:
        _free_earlier_runs()
        yield


def _free_earlier_runs() -> None:
    """Free the models of this process's earlier runs. Few objects hold much memory, so Python would be slow to."""
    from fedloom.runtime.prefect.leftovers import forget_stopped_services

    if forget_stopped_services():
        gc.collect()


@contextlib.contextmanager
def _outside_event_loop() -> Iterator[None]:
    """Hide a notebook's event loop, in which Prefect's functions would return coroutines. It is blocked meanwhile.

    A thread would do as well, but an interrupt would not reach it.
    """
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
