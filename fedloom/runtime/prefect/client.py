"""Prefect's client side: declaring our Prefect tasks, and making sure that a server has recorded them."""

import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

import httpx
from prefect import get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.events.worker import EventsWorker
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import APILogWorker
from prefect.runtime import task_run
from prefect.settings import temporary_settings
from prefect.utilities.annotations import quote

from fedloom.core.environment import home
from fedloom.core.errors import DiskFull, require_room
from fedloom.runtime.keys import prefect_variables

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)

_RECORDING_DEADLINE_S = 30
_last_ended: deque[UUID] = deque(maxlen=1)
_is_recording = ContextVar("is_recording", default=True)


def uncached_task(label: str | Callable[..., str] | None = None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Declare a task whose arguments Prefect does not hash and whose result it does not store: we have caches."""

    def declare(function: Callable[P, T]) -> Callable[P, T]:
        @task(task_run_name=label or function.__name__, cache_policy=NO_CACHE, persist_result=False)
        @functools.wraps(function)
        def declared(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            finally:
                _last_ended.append(UUID(task_run.id))

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if not is_recording():
                return function(*args, **kwargs)
            # Quoted, an argument is not searched for futures, element by element.
            result: T = declared(*map(quote, args), **{name: quote(value) for name, value in kwargs.items()})
            return result

        return call

    return declare


@contextlib.contextmanager
def recording(is_on: bool) -> Iterator[None]:
    """Say whether Prefect shows what the block does. If not, its tasks are plain calls, which saves 30 ms on each."""
    token = _is_recording.set(is_on)
    try:
        yield
    finally:
        _is_recording.reset(token)


def is_recording() -> bool:
    return _is_recording.get()


@contextlib.contextmanager
def using_server(url: str, is_ours: bool) -> Iterator[None]:
    """Send flows to this server. One that we started is waited for at the end, since it ends with this process."""
    settings: dict[Any, Any] = prefect_variables(url)
    if is_ours:
        # Our server ends with the command, so links lead to where `fedloom up` shows its database.
        settings |= {"ui_url": "http://127.0.0.1:4200", "client.server_version_check_enabled": False}
    with temporary_settings(settings):
        try:
            yield
        finally:
            if is_ours and _last_ended:
                with contextlib.suppress(DiskFull):  # On a full disk we would wait in vain.
                    require_room(home())
                    if not _wait_until_recorded(_last_ended[0]):
                        log.warning("Prefect has not recorded the last tasks. The results are not affected.")


def _wait_until_recorded(task_run_id: UUID) -> bool:
    # Tasks reach the database as events, later and in order.
    EventsWorker.drain_all(timeout=_RECORDING_DEADLINE_S)
    APILogWorker.drain_all(timeout=_RECORDING_DEADLINE_S)
    deadline = time.monotonic() + _RECORDING_DEADLINE_S
    with contextlib.suppress(httpx.TransportError), get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            with contextlib.suppress(ObjectNotFound):
                state = client.read_task_run(task_run_id).state
                if state and state.is_final():
                    return True
            time.sleep(0.1)
    return False
