"""Secure aggregation among peers, as in DISCO.

Each peer splits its model into additive shares, one for every peer. Each publishes the sum of the shares that it
holds, and those sums add up to the sum of the models.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom.aggregation.aggregators import Aggregator, GatheringAggregator, NothingToReport, Term
from fedloom.aggregation.options import SecureAggregation
from fedloom.aggregation.secure.primitives import BYTES_PER_VALUE, KEY_BYTES, FixedPoint, add_mask, clamp
from fedloom.aggregation.stage import AggregationRule, CountingStage, State, Turnout
from fedloom.core.errors import InputError
from fedloom.core.numeric import Array
from fedloom.core.randomness import stream

# Of two peers, each could subtract its own model from the sum.
_FEWEST_PEERS = 3


def split(secret: Array, count: int, random: np.random.Generator, max_share_value: float | None) -> Iterator[Array]:
    """Split a secret into shares that add up to it.

    All but the last are random: uniform modulo 2^64, or float32 within ± max_share_value.
    """
    rest = secret.copy()
    for _ in range(count - 1):
        if max_share_value is None:
            share = np.zeros_like(secret)
            add_mask(share, random.bytes(KEY_BYTES))
        else:
            share = random.uniform(-max_share_value, max_share_value, len(secret)).astype(np.float32)
        rest -= share
        yield share
    yield rest


@dataclass
class AdditiveShares(CountingStage, AggregationRule):
    """The aggregation rule of secure aggregation among peers."""

    options: SecureAggregation
    size: int
    seed: int
    counter = "values_clamped"

    def aggregator(self, state: State, round: int, asked: Mapping[int, float]) -> Aggregator[Any]:
        return _SharedMean(self, state, round)

    def traffic(self, asked: int, down: int, up: int) -> tuple[int, int]:
        """The bytes that pass each way between two peers: a share, and a sum of shares."""
        each_way = 2 * self.size * (4 if self.options.max_share_value else BYTES_PER_VALUE)
        return each_way, each_way

    def check(self, turnout: Turnout) -> None:
        if turnout.asked < _FEWEST_PEERS:
            raise InputError(
                f"aggregation: secure needs {_FEWEST_PEERS} peers, or each could work out the other's model, "
                f"and there are {turnout.asked}. Add clients, or use the mean."
            )


@dataclass
class _SharedMean(GatheringAggregator):
    """The plain mean over the peers that finished training, by way of shares. It stays on the driver."""

    rule: AdditiveShares
    state: State
    round: int

    def combine(self, terms: Sequence[Term]) -> Array:
        if len(terms) < _FEWEST_PEERS:
            raise NothingToReport(f"additive shares need {_FEWEST_PEERS} peers")
        options = self.rule.options
        if options.max_share_value:
            return self._exchange(terms, (term.value for term in terms)) / len(terms)
        self.state[self.rule.counter] += sum(clamp(term.value, options.max_value) for term in terms)
        encoding = FixedPoint.for_range(options.max_value, len(terms))
        encoded = (encoding.encode(term.value) for term in terms)
        return encoding.decode(self._exchange(terms, encoded)) / len(terms)

    def _exchange(self, terms: Sequence[Term], secrets: Iterator[Array]) -> Array:
        bound = self.rule.options.max_share_value
        held = np.zeros((len(terms), self.rule.size), np.float32 if bound else np.uint64)
        for place, (term, secret) in enumerate(zip(terms, secrets, strict=True)):
            random = stream(self.rule.seed, "additive shares", self.round, term.client)
            # The last share, the only one that depends on the model, stays with its owner.
            for step, share in enumerate(split(secret, len(terms), random, bound), start=1):
                held[(place + step) % len(terms)] += share
        return np.asarray(held.sum(axis=0))
