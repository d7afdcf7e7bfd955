"""The server's step for a whole model: which optimizer steps which parameter, and the options that say so."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from fedloom.aggregation.optimizers import AnyServerOptimizer, Ftrl, Moments, Optimizer, ServerSgd
from fedloom.core.errors import InputError
from fedloom.core.large_arrays import blocks
from fedloom.core.numeric import Array
from fedloom.core.options import Conflict, Options, matching

if TYPE_CHECKING:  # It brings torch, which loading the options must not wait for.
    from fedloom.training.layout import Slot, WeightLayout


class Group(Options):
    """Parameters with a server optimizer of their own."""

    parameters: list[str] | None = Field(
        None,
        min_length=1,
        description="Names of parameters or submodules, in which * matches anything. Default: the group's name.",
    )
    optimizer: AnyServerOptimizer = Field(description="Steps them, in place of server.optimizer.")


class EmbeddingTableOptions(Options):
    """An nn.Embedding of which a client needs only the rows that its data names."""

    name: str = Field(description="The submodule, as named_modules() calls it.")
    columns: list[NonNegativeInt] | None = Field(
        None, min_length=1, description="Which columns of the input hold its ids, counted from 0. Default: all."
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class ServerOptions(Options):
    """How the server turns an aggregated update into a step, and where it keeps the model."""

    optimizer: AnyServerOptimizer = Field(ServerSgd(), description="The optimizer that applies each aggregated update.")
    groups: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], Group] = Field(
        {}, description="Other optimizers for parts of the model, each under a name of your choice."
    )
    shards: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Keep this many model shards on the workers, and send tables by row.",
    )
    tables: list[EmbeddingTableOptions] = Field(
        [], description="The model's embedding tables. wide_and_deep names its own."
    )

    conflicts = (
        Conflict(
            "shards",
            ("strategy.type",),
            "only FedAvg can do without the whole model in one place",
            unless="runs on shards",
        ),
        Conflict(
            "shards",
            ("privacy", "secure aggregation"),
            "noise or masks make each update dense, and row ids reveal a client's data",
        ),
        Conflict(
            "shards",
            ("robust aggregation", "attack", "update.zeroing", "update.clipping", "update.compression"),
            "it needs whole updates, which are never built",
        ),
        Conflict("shards", ("train.keep_state",), "a client's optimizer state is as large as the whole model"),
    )


def optimizers_by_parameter(server: ServerOptions, parameters: Sequence[str]) -> dict[str, Optimizer]:
    """The optimizer of each of these trainable parameters, by `server.groups`."""
    group_of: dict[str, str] = {}
    for label, group in server.groups.items():
        for pattern in group.parameters or [label]:
            for name in matching(pattern, parameters, f"server.groups.{label}"):
                if group_of.setdefault(name, label) != label:
                    raise InputError(f"server.groups: {name} is in both {group_of[name]} and {label}. Leave it in one.")
    own = {name: server.groups[label].optimizer for name, label in group_of.items()}
    return {name: own.get(name, server.optimizer) for name in parameters}


@dataclass(frozen=True)
class _Segment:
    """Neighbouring parameters that take a step together, or one table that takes it by row."""

    optimizer: Optimizer
    span: slice
    table: "Slot | None"


class ServerOptimizer:
    """The optimizer of the whole model, which steps each parameter by the optimizer of its group."""

    def __init__(self, server: ServerOptions, layout: "WeightLayout", tables: Collection[str] = ()) -> None:
        """`tables` names the parameters that are embedding tables, which a lazy optimizer steps by row."""
        optimizers = optimizers_by_parameter(server, [slot.name for slot in layout.weights])
        self._segments = _segments(layout, optimizers, tables)

    def step(self, weights: Array, change: Array, state: dict[str, Any], rows_used: Mapping[str, Array] = {}) -> Array:
        """The new weights. `state` is updated in place; `rows_used` has each table's rows in this step's data."""
        step = state.get("steps", 0) + 1
        state["steps"] = step
        new = np.empty_like(weights)
        for segment in self._segments:
            old = weights[segment.span]
            delta = change[segment.span]
            moments = state.setdefault(f"from {segment.span.start}", {})
            table = segment.table
            if table:
                old = old.reshape(table.shape)
                delta = delta.reshape(table.shape)
                # Noise or weight decay changes rows that no data names. A change is never dropped.
                changed_rows = np.flatnonzero(delta.any(1))
                parts: Iterable[Array | slice] = [np.union1d(rows_used[table.name], changed_rows)]
                new[segment.span] = old.ravel()
            else:
                parts = blocks(len(old))
            _step_parts(segment.optimizer, old, delta, parts, moments, step, out=new[segment.span].reshape(old.shape))
        return new

    def metrics(self, weights: Array) -> dict[str, float]:
        sparse = [weights[segment.span] for segment in self._segments if isinstance(segment.optimizer, Ftrl)]
        return {"ftrl_zero_share": float((np.concatenate(sparse) == 0).mean())} if sparse else {}


def _step_parts(
    optimizer: Optimizer,
    weights: Array,
    change: Array,
    parts: Iterable[Array | slice],
    moments: Moments,
    step: int,
    out: Array,
) -> None:
    """Step each part in turn, into `out`. A part is some rows of a table, or a block of a vector."""
    existing = list(moments)
    for part in parts:
        own = {name: moments[name][part] for name in existing}
        out[part] = optimizer.step(weights[part], change[part], own, step)
        for name, values in own.items():
            if name not in moments:
                moments[name] = np.zeros(weights.shape, values.dtype)
            moments[name][part] = values


def _segments(layout: "WeightLayout", optimizers: Mapping[str, Optimizer], tables: Collection[str]) -> list[_Segment]:
    def kind(slot: "Slot") -> "tuple[Optimizer, Slot | None]":
        by_row = slot.name in tables and optimizers[slot.name].is_lazy
        return optimizers[slot.name], slot if by_row else None

    segments = []
    for (optimizer, table), neighbours in itertools.groupby(layout.weights, kind):
        spans = [slot.span for slot in neighbours]
        segments.append(_Segment(optimizer, slice(spans[0].start, spans[-1].stop), table))
    return segments
