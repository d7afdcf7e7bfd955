"""Secure aggregation with a server: each client masks on its worker, and the root takes the masks off the sum."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedloom.aggregation.aggregators import Aggregator
from fedloom.aggregation.options import SecureAggregation
from fedloom.aggregation.secure.primitives import BYTES_PER_VALUE, FixedPoint, clamp
from fedloom.aggregation.secure.protocol import RoundSetup, message_bytes, protocol_for
from fedloom.aggregation.stage import CountingStage, MeanRule, Turnout
from fedloom.core.errors import InputError
from fedloom.core.messages import ClientResult, ClientTask
from fedloom.core.numeric import Array
from fedloom.core.randomness import stream

log = logging.getLogger(__name__)
_MANY_NEIGHBOURS = 100


class Masked(NamedTuple):
    """A sum of masked uploads, and the clients that are in it."""

    vector: Array
    clients: frozenset[int]


@dataclass(frozen=True)
class MaskedSum:
    """The aggregator of one round, which adds up masked uploads and unmasks only their sum."""

    size: int
    encoding: FixedPoint
    setup: RoundSetup

    def upload(self, client: int, value: Array, weight: float) -> Array:
        """All that the server receives of one update."""
        encoded = self.encoding.encode(value, weight)
        protocol_for(self.setup).participant(client).mask(encoded)
        return encoded

    def zero(self) -> Masked:
        return Masked(np.zeros(self.size, np.uint64), frozenset())

    def accumulate(self, total: Masked, client: int, value: Array, weight: float) -> Masked:
        np.add(total.vector, self.upload(client, value, weight), out=total.vector)
        return Masked(total.vector, total.clients | {client})

    def merge(self, first: Masked, second: Masked) -> Masked:
        return Masked(first.vector + second.vector, first.clients | second.clients)

    def unmasked(self, total: Masked) -> Array:
        vector = total.vector.copy()
        protocol_for(self.setup).unmask(vector, total.clients)
        return vector

    def report(self, total: Masked) -> Array:
        return self.encoding.decode(self.unmasked(total))


@dataclass
class Masking(CountingStage, MeanRule):
    """The aggregation rule of secure aggregation with a server."""

    options: SecureAggregation
    size: int
    seed: int
    always_opens: bool = False
    """Whether any number of uploads opens the sum. Under central privacy a failure would tell who was missing."""
    counter = "values_clamped"

    def apply(self, task: ClientTask, result: ClientResult) -> None:
        result.measurements[self.counter] = clamp(result.delta, self.options.max_value)

    def sum(self, round: int, asked: Mapping[int, float]) -> Aggregator[Any]:
        ring = stream(self.seed, "secure ring", round).permutation(sorted(asked))
        setup = RoundSetup(tuple(ring.tolist()), self._degree(len(ring)), self._threshold(len(ring)), self.seed, round)
        encoding = FixedPoint.for_range(self.options.max_value, sum(map(abs, asked.values())))
        return MaskedSum(self.size, encoding, setup)

    def traffic(self, asked: int, down: int, up: int) -> tuple[int, int]:
        more_down, more_up = message_bytes(self._degree(asked))
        return down + more_down, BYTES_PER_VALUE * self.size + more_up

    def check(self, turnout: Turnout) -> None:
        uploads = turnout.updates
        asked = turnout.asked
        threshold = self._threshold(asked)
        if uploads is not None and threshold > uploads:
            other_mend = ", or lower aggregation.threshold" if threshold > 2 else ""
            raise InputError(
                f"aggregation: secure needs {threshold} uploads to open their sum, and a round takes only {uploads}. "
                f"Raise strategy.fraction_of_clients_per_round{other_mend}."
            )
        if self._degree(asked) > _MANY_NEIGHBOURS and not self.options.neighbours:
            log.warning("Each of %d clients masks with every other, which is slow: try aggregation.neighbours.", asked)

    def _degree(self, asked: int) -> int:
        return max(min(self.options.neighbours or asked, asked - 1), 0)

    def _threshold(self, asked: int) -> int:
        if self.always_opens:
            return 1
        majority = (self._degree(asked) + 1) // 2 + 1
        return self.options.threshold or max(majority, 2)
