"""One shard: its rows of each parameter with their optimizer state, after MindSpore's parameter server.

A round is lookups, then pushes, then one commit. Until the commit nothing changes, and every call may be repeated.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from fedloom.aggregation.optimizers import Moments
from fedloom.core.errors import InputError
from fedloom.core.numeric import Array
from fedloom.model_stores.sharded.plan import ShardedParameter
from fedloom.model_stores.sharded.row_range import NUMBERS_AT_ONCE, RowRange
from fedloom.storage.store import Store


class RowDeltas(NamedTuple):
    """Changes to rows of one parameter. No client names a row twice."""

    clients: Array
    ids: Array
    values: Array

    @classmethod
    def joined(cls, parts: Sequence["RowDeltas"]) -> "RowDeltas":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, which: Array) -> "RowDeltas":
        return RowDeltas(*(column[which] for column in self))


@dataclass(frozen=True)
class Push:
    """Some clients' updates for one shard, by parameter."""

    round: int
    clients: Sequence[int]
    deltas: Mapping[str, RowDeltas]


class Committed(NamedTuple):
    """What a shard reports after a round's step."""

    is_finite: bool
    rows_received: int
    """How many table rows arrived, counted once for each client that sent them."""
    zeros: int
    """How many of the weights that FTRL steps are zero."""


class ModelShard:
    """One part of the model, on a worker. It answers lookups, collects pushes, and steps on a commit."""

    def __init__(self, index: int, plan: Sequence[ShardedParameter]) -> None:
        """A shard holds nothing until `initialize`, and so is cheap to send to its worker."""
        self._index = index
        self._plan = plan
        self._held: dict[str, RowRange] = {}
        self._round = 0
        self._pushed: set[int] = set()
        self._pending: list[Mapping[str, RowDeltas]] = []
        self._committed: Committed | None = None

    def initialize(self) -> None:
        """Allocate the shard's rows. Tables start from their initializers, and dense tensors at zero."""
        self._held = {}
        for parameter in self._plan:
            rows = parameter.range_of(self._index)
            if rows:
                self._held[parameter.name] = RowRange(parameter, rows)

    def assign(self, name: str, start: int, rows: Array) -> None:
        held = self._held[name]
        held.write(np.arange(len(rows)) + (start - held.start), rows, {})

    def lookup(self, ids: Mapping[str, Array]) -> dict[str, Array]:
        return {name: self._held[name].weights[each - self._held[name].start] for name, each in ids.items()}

    def pull(self, name: str, rows: range) -> Array:
        held = self._held[name]
        return held.weights[rows.start - held.start : rows.stop - held.start].copy()

    def push(self, *pushes: Push) -> None:
        """Keep the deltas of each (round, client) that is new."""
        for push in pushes:
            if self._open(push.round):
                new = [client for client in push.clients if client not in self._pushed]
                self._pushed.update(new)
                self._pending.append(
                    {name: each.take(np.isin(each.clients, new)) for name, each in push.deltas.items()}
                )

    def commit(self, round: int, accepted: Mapping[int, float], divisor: float, step: int) -> Committed:
        """Step by Σ weight × Δ / divisor over the accepted clients, unless this round is over."""
        if not self._open(round):
            return self._committed or Committed(True, 0, self._zeros())
        clients, weights = (np.array(column) for column in zip(*sorted(accepted.items()), strict=True))
        is_finite = True
        received = 0
        for name, held in self._held.items():
            nothing = RowDeltas(clients[:0], clients[:0], held.weights[:0])
            sent = RowDeltas.joined([nothing, *(push[name] for push in self._pending if name in push)])
            sent = sent.take(np.isin(sent.clients, clients))
            sent = sent.take(np.argsort(sent.clients, kind="stable"))
            ids, places = np.unique(sent.ids, return_inverse=True)
            total = np.zeros((len(ids), held.parameter.width), np.float32)
            with np.errstate(all="ignore"):
                scaled = sent.values * weights[np.searchsorted(clients, sent.clients), None].astype(np.float32)
                np.add.at(total, places, scaled)
                is_finite &= held.step(ids - held.start, total / divisor, step)
            received += len(sent.ids) if held.parameter.initializer else 0
        self._pending = []
        self._committed = Committed(is_finite, received, self._zeros())
        return self._committed

    def save(self, folder: Store) -> dict[str, str]:
        """Write the rows that no longer follow from their initializer, and return each file's hash."""
        hashes: dict[str, str] = {}
        for number, arrays in enumerate(self._files()):
            name = f"shard-{self._index}-{number}.safetensors"
            content = safetensors.numpy.save(arrays)
            folder.write(name, content)
            hashes[name] = hashlib.sha256(content).hexdigest()
        return hashes

    def load(self, folder: Store, hashes: Mapping[str, str]) -> None:
        """Read back what `save` wrote, given the hashes that it returned. Call `initialize` first."""
        for file, sha256 in hashes.items():
            content = folder.read(file) if folder.exists(file) else b""
            if hashlib.sha256(content).hexdigest() != sha256:
                raise damaged(folder, file)
            by_parameter: dict[str, Moments] = {}
            for key, array in safetensors.numpy.load(content).items():
                name, _, kind = key.rpartition("/")
                by_parameter.setdefault(name, {})[kind] = array
            for name, arrays in by_parameter.items():
                held = self._held.get(name)
                ids = arrays.pop("ids")
                weights = arrays.pop("weights")
                if held is None or not self._fits(held.parameter, ids, weights):
                    raise InputError(
                        f"The model's {name} has another shape than in the run's checkpoint. "
                        "Undo the change to its code, or start a new run."
                    )
                held.write(ids - held.start, weights, arrays)

    def _fits(self, parameter: ShardedParameter, ids: Array, weights: Array) -> bool:
        """Whether saved rows have the parameter's width, and lie in this shard's range of it."""
        span = parameter.range_of(self._index)
        return bool(weights.shape[1] == parameter.width and span.start <= ids[0] <= ids[-1] < span.stop)

    def _open(self, round: int) -> bool:
        """Whether the round still takes pushes. A later round drops those of one that was skipped."""
        if round > self._round:
            self._round = round
            self._pushed = set()
            self._pending = []
            self._committed = None
        return round == self._round and self._committed is None

    def _zeros(self) -> int:
        return sum(held.zeros for held in self._held.values())

    def _files(self) -> Iterator[dict[str, Array]]:
        arrays: dict[str, Array] = {}
        for name, held in self._held.items():
            for rows in held.live_rows():
                if f"{name}/ids" in arrays or sum(each.size for each in arrays.values()) > NUMBERS_AT_ONCE:
                    yield arrays
                    arrays = {}
                kept = {"ids": rows + held.start, "weights": held.weights[rows], **held.moments_of(rows)}
                arrays |= {f"{name}/{kind}": each for kind, each in kept.items()}
        if arrays:
            yield arrays


def damaged(folder: Store, file: str) -> InputError:
    return InputError(
        f"{folder.url}/{file} is missing or damaged. Remove that folder to resume from the checkpoint before it."
    )
