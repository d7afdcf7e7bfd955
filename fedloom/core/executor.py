"""The protocol for running functions on workers, and its in-process form. fedloom.runtime.dask has the other."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from fedloom.core.memory import memory_limit

T = TypeVar("T")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)


class Handle(Protocol[T_co]):
    """A future: the result of a call, which is freed when its handle is."""

    def result(self) -> T_co: ...


class Host(Protocol[T_co]):
    """An object with state that lives on one worker. If the worker is lost, its calls raise StateLost."""

    def call(self, method: Callable[..., R], *inputs: Handle[Any], **arguments: Any) -> Handle[R]:
        """Start `method(the object, *results of inputs, **arguments)`.

        Calls run one at a time, in any order, and perhaps twice or only when their result is asked for.
        """

    def close(self) -> None:
        """Free the object."""


class Capacity(NamedTuple):
    """The workers and the memory that an executor has."""

    workers: int
    are_local: bool
    """Whether the workers are all on this machine, and so share its memory and its files."""
    memory: int
    """The bytes of this machine's memory that may be used."""


class Executor(Protocol):
    """Runs functions on workers, and keeps values and objects there."""

    def capacity(self) -> Capacity: ...

    def share(self, value: T) -> Handle[T]:
        """Send a value that many calls will take to each worker once."""

    def deliver(self, shared: Handle[Any]) -> None:
        """Wait until every worker has a shared value. On a worker that lacks it, `submit_direct` just submits."""

    def submit(self, function: Callable[..., T], *inputs: Handle[Any], **arguments: Any) -> Handle[T]:
        """Start `function(*results of inputs, **arguments)`."""

    def submit_direct(self, function: Callable[..., T], shared: Handle[Any], **arguments: Any) -> Handle[T]:
        """A quicker `submit` that copies less, for one of a few calls whose results go only to the caller."""

    def host(self, values: Sequence[T]) -> list[Host[T]]:
        """Spread these objects over the workers, where they stay."""


class Deferred(Generic[T]):
    """A call that waits until its result is needed, so a tree of sums holds only one branch at a time."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call: Callable[[], T] | None = call

    def result(self) -> T:
        if self._call is not None:
            self._value = self._call()
            self._call = None
        return self._value


class _LocalHost(Generic[T]):
    def __init__(self, value: T) -> None:
        self._value = value

    def call(self, method: Callable[..., R], *inputs: Handle[Any], **arguments: Any) -> Handle[R]:
        return Deferred(lambda: method(self._value, *(handle.result() for handle in inputs), **arguments))

    def close(self) -> None:
        del self._value


class InProcess:
    """The executor that runs everything in the calling process."""

    def capacity(self) -> Capacity:
        return Capacity(workers=1, are_local=True, memory=memory_limit())

    def share(self, value: T) -> Handle[T]:
        return Deferred(lambda: value)

    def deliver(self, shared: Handle[Any]) -> None:
        pass

    def submit(self, function: Callable[..., T], *inputs: Handle[Any], **arguments: Any) -> Handle[T]:
        return Deferred(lambda: function(*(handle.result() for handle in inputs), **arguments))

    def submit_direct(self, function: Callable[..., T], shared: Handle[Any], **arguments: Any) -> Handle[T]:
        return self.submit(function, shared, **arguments)

    def host(self, values: Sequence[T]) -> list[Host[T]]:
        return [_LocalHost(value) for value in values]
