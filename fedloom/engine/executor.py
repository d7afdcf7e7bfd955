"""Where pure functions run. The engine knows only this protocol; Dask's side of it is in fedloom.tasks."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Handle(Protocol[T_co]):
    """A result, which is freed when its handle is."""

    def result(self) -> T_co: ...


class Executor(Protocol):
    def share(self, value: T) -> Handle[T]:
        """A value that many calls take: it travels to each worker once."""

    def submit(self, function: Callable[..., T], *inputs: Handle[Any], **arguments: Any) -> Handle[T]:
        """Start `function(*results of inputs, **arguments)`."""


class Deferred(Generic[T]):
    """A call that waits until its result is needed, so a tree of sums holds only one branch at a time."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call: Callable[[], T] | None = call

    def result(self) -> T:
        if self._call is not None:
            self._value = self._call()
            self._call = None
        return self._value


class InProcess:
    def share(self, value: T) -> Handle[T]:
        return Deferred(lambda: value)

    def submit(self, function: Callable[..., T], *inputs: Handle[Any], **arguments: Any) -> Handle[T]:
        return Deferred(lambda: function(*(handle.result() for handle in inputs), **arguments))
