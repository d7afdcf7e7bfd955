"""Which model shard holds what. A dense tensor is treated as a table of one row, which every client uses."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedloom.aggregation.optimizers import Optimizer
from fedloom.core.numeric import Array
from fedloom.model_stores.initializers import TableInitializer
from fedloom.training.layout import WeightLayout

ONLY_ROW = np.zeros(1, np.int64)


@dataclass(frozen=True)
class ShardedParameter:
    """One parameter: shard s holds its rows from cuts[s] up to cuts[s + 1]."""

    name: str
    width: int
    cuts: tuple[int, ...]
    optimizer: Optimizer
    initializer: TableInitializer | None
    """Only a table has one."""

    def rows_used(self, x: Array) -> Array:
        return self.initializer.table.rows_used(x) if self.initializer else ONLY_ROW

    def range_of(self, shard: int) -> range:
        return range(self.cuts[shard], self.cuts[shard + 1])

    def is_on(self, shard: int, ids: Array) -> Array:
        return (self.cuts[shard] <= ids) & (ids < self.cuts[shard + 1])


def plan_shards(
    layout: WeightLayout,
    optimizers: Mapping[str, Optimizer],
    initializers: Sequence[TableInitializer],
    shards: int,
) -> list[ShardedParameter]:
    """Decide which shard holds what. A table is cut into even ranges, and dense tensor k goes to shard k mod S."""
    by_name = {initializer.table.parameter: initializer for initializer in initializers}
    keys = itertools.count()
    plan = []
    for slot in layout.weights:
        initializer = by_name.get(slot.name)
        if initializer:
            each, more = divmod(initializer.table.rows, shards)
            width = initializer.table.width
            cuts = [shard * each + min(shard, more) for shard in range(shards + 1)]
        else:
            home = next(keys) % shards
            width = slot.span.stop - slot.span.start
            cuts = [int(shard > home) for shard in range(shards + 1)]
        plan.append(ShardedParameter(slot.name, width, tuple(cuts), optimizers[slot.name], initializer))
    return plan
