"""Objects that stay on one Dask worker, such as the parameter server's model shards.

A call is an ordinary task, pinned to that worker, so its inputs and results pass between workers and not through
the driver. Dask would let such a task wait for ever for a worker that is gone, so waiting includes checking for it.
"""

import functools
import pickle
import threading
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from dask.utils import key_split
from distributed import Client, Future

from fedloom.core.errors import StateLost
from fedloom.core.executor import Handle
from fedloom.core.large_arrays import is_large
from fedloom.core.numeric import Array

T = TypeVar("T")
R = TypeVar("R")

_FIRST_CHECK_S = 0.5
_KEYS_TO_CACHE = 100
_LOST = "A worker was lost with a shard of the model."


@dataclass(frozen=True)
class HostedResult(Generic[T]):
    """A result that cannot be made again without the objects on these workers."""

    future: "Future[T]"
    workers: frozenset[str]

    def result(self) -> T:
        timeout_s = _FIRST_CHECK_S
        while True:
            try:
                return self.future.result(timeout_s)
            except TimeoutError:
                if self.future.status == "error":
                    return self.future.result()
            if not self.workers <= self.future.client.nthreads().keys():
                raise StateLost(_LOST)
            # A timeout also breaks off the result's transfer, which must be let finish some time.
            timeout_s *= 1.5


def submit_tracking_hosts(
    submit: Callable[[list[Any]], "Future[T]"], inputs: Iterable[Any], workers: frozenset[str] = frozenset()
) -> Handle[T]:
    """Call `submit` with the inputs' bare futures. What is made from a HostedResult depends on its workers too."""
    futures = []
    for each in inputs:
        if isinstance(each, HostedResult):
            futures.append(each.future)
            workers |= each.workers
        else:
            futures.append(each)
    future = submit(futures)
    return HostedResult(future, workers) if workers else future


class DaskHost(Generic[T]):
    """The driver's handle on one object that a worker holds."""

    def __init__(self, client: Client, worker: str, value: T) -> None:
        self._client = client
        self._worker = worker
        self._key = f"host-{uuid.uuid4().hex}"
        # Dask never spills or moves an actor, and frees it with its future, even if this process is killed.
        self._actor = client.submit(_Slot, self._key, key=f"{self._key}-slot", workers=[worker], actor=True)
        HostedResult(self._actor, frozenset([worker])).result()
        # Not in the actor's own task, which Dask would run again on a worker that restarts at the same address.
        self._submit("fill-slot", functools.partial(_fill_slot, self._key, value), ()).result()

    def call(self, method: Callable[..., R], *inputs: Any, **arguments: Any) -> Handle[R]:
        call = functools.partial(_call_method, self._key, functools.partial(method, **arguments))
        return self._submit(method.__name__, call, inputs)

    def close(self) -> None:
        self._actor.release()

    def _submit(self, name: str, call: Callable[..., R], inputs: Iterable[Any]) -> Handle[R]:
        # Ahead of training, which on other workers may be waiting for this.
        submit = functools.partial(submit_pickled, self._client, name, call, workers=[self._worker], priority=1)
        return submit_tracking_hosts(submit, inputs, frozenset([self._worker]))


def submit_pickled(
    client: Client, name: str, call: Callable[..., T], inputs: Iterable[Any], **options: Any
) -> "Future[T]":
    """Submit a call as bytes, which are neither searched for futures nor unpacked by the scheduler."""
    apart: list[Array] = []

    def is_copied(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        # Dask copies bytes at every hop, and arrays never. But it sends later, so they must be unable to change.
        is_apart = raw.readonly and is_large(raw.nbytes)
        if is_apart:
            apart.append(np.frombuffer(raw, np.uint8))
        return not is_apart

    pickled = pickle.dumps(call, protocol=5, buffer_callback=is_copied)
    return client.submit(_call_pickled, pickled, apart, *inputs, key=f"{name}-{uuid.uuid4().hex}", **options)


def forget_old_keys() -> None:
    """Empty Dask's cache of keys' prefixes, which would grow to 100,000, since none of our keys comes twice."""
    if key_split.cache_info().currsize > _KEYS_TO_CACHE:
        key_split.cache_clear()


def _call_pickled(pickled: bytes, apart: list[Array], *inputs: Any) -> Any:
    forget_old_keys()
    return pickle.loads(pickled, buffers=apart)(*inputs)


class _Slot:
    """The Dask actor that holds an object on its worker."""

    value: Any = None

    def __init__(self, key: str) -> None:
        self.lock = threading.Lock()
        _slots[key] = self


_slots: WeakValueDictionary[str, _Slot] = WeakValueDictionary()


def _fill_slot(key: str, value: Any) -> None:
    slot = _slots.get(key)
    if slot is None:
        raise StateLost(_LOST)
    slot.value = value


def _call_method(key: str, method: Callable[..., R], *inputs: Any) -> R:
    slot = _slots.get(key)
    if slot is None or slot.value is None:
        raise StateLost(_LOST)
    with slot.lock:
        return method(slot.value, *inputs)
