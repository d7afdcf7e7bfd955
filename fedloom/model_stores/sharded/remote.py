"""All the shards of one model, as the driver sees them. Rows pass through the driver only to or from a file."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from fedloom.core.executor import Executor, Handle, Host
from fedloom.core.numeric import Array
from fedloom.model_stores.sharded.plan import ShardedParameter
from fedloom.model_stores.sharded.row_range import NUMBERS_AT_ONCE
from fedloom.model_stores.sharded.shard import ModelShard, damaged
from fedloom.storage.store import Store

T = TypeVar("T")
_INDEX = "shards.json"


class RemoteShards:
    """The driver's handle on all the model shards, which live on the workers."""

    def __init__(self, plan: Sequence[ShardedParameter], executor: Executor, fill: Callable[[], None]) -> None:
        """`fill` is called once the shards exist, to give them the first weights."""
        self.plan = plan
        self._executor = executor
        self._fill = fill
        self._hosts: list[Host[ModelShard]] = []

    @property
    def hosts(self) -> list[Host[ModelShard]]:
        """The shards on their workers. They are made on first use, so that checking an experiment builds no table."""
        if not self._hosts:
            count = len(self.plan[0].cuts) - 1
            self._hosts = self._executor.host([ModelShard(index, self.plan) for index in range(count)])
            self.each(ModelShard.initialize)
            self._fill()
        return self._hosts

    def each(self, method: Callable[..., T], **arguments: Any) -> list[T]:
        """Call every shard at once, and wait for them all."""
        return _results([host.call(method, **arguments) for host in self.hosts])

    def lookup(self, ids: Mapping[str, Array]) -> list[Handle[dict[str, Array]]]:
        """Ask for these rows of each parameter. Returns the answers of the shards that hold any, in order."""
        answers = []
        for shard, host in enumerate(self.hosts):
            held = {each.name: ids[each.name][each.is_on(shard, ids[each.name])] for each in self.plan}
            wanted = {name: rows for name, rows in held.items() if len(rows)}
            if wanted:
                answers.append(host.call(ModelShard.lookup, ids=wanted))
        return answers

    def push(self, pushes_for: Callable[[int], Sequence[Handle[Any]]]) -> None:
        _results([host.call(ModelShard.push, *pushes_for(shard)) for shard, host in enumerate(self.hosts)])

    def assign(self, parameter: ShardedParameter, read: Callable[[range], Array]) -> None:
        for host, rows in self._pieces(parameter):
            host.call(ModelShard.assign, name=parameter.name, start=rows.start, rows=read(rows)).result()

    def pull(self, parameter: ShardedParameter) -> Iterator[Array]:
        for host, rows in self._pieces(parameter):
            yield host.call(ModelShard.pull, name=parameter.name, rows=rows).result()

    def save(self, folder: Store) -> None:
        folder.write(_INDEX, json.dumps({"sha256": self.each(ModelShard.save, folder=folder)}).encode())

    def load(self, folder: Store) -> None:
        try:
            hashes = json.loads(folder.read(_INDEX))["sha256"]
        except (FileNotFoundError, ValueError):
            raise damaged(folder, _INDEX) from None
        pairs = zip(self.hosts, hashes, strict=True)
        _results([host.call(ModelShard.load, folder=folder, hashes=own) for host, own in pairs])

    def close(self) -> None:
        while self._hosts:
            self._hosts.pop().close()

    def _pieces(self, parameter: ShardedParameter) -> Iterator[tuple[Host[ModelShard], range]]:
        height = max(NUMBERS_AT_ONCE // parameter.width, 1)
        for host, (start, stop) in zip(self.hosts, itertools.pairwise(parameter.cuts), strict=True):
            yield from ((host, range(top, min(top + height, stop))) for top in range(start, stop, height))


def _results(handles: Sequence[Handle[T]]) -> list[T]:
    return [handle.result() for handle in handles]
