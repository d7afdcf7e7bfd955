"""The stages that add noise: a client to its own update, or the server to the sum.

The server's is from McMahan et al. 2018, "Learning Differentially Private Recurrent Language Models":

    (Σ clipped Δ + N(0, (zR)²)) / (qK)

The divisor is the expected turnout: the real one would tell whether a client took part.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from fedloom.aggregation.aggregators import Aggregator, Total
from fedloom.aggregation.bounds import Quantile
from fedloom.aggregation.privacy.options import PrivateQuantileTracking
from fedloom.aggregation.stage import AggregationRule, MeanRule, RunPlan, Stage, State
from fedloom.core.errors import InputError
from fedloom.core.messages import ClientResult, ClientTask
from fedloom.core.numeric import Array
from fedloom.core.randomness import stream


@dataclass
class LocalNoise(Stage):
    """The stage in which a client adds Gaussian noise to its own update."""

    deviation: float

    def apply(self, task: ClientTask, result: ClientResult) -> None:
        result.delta += self.deviation * task.random("local noise").standard_normal(len(result.delta), np.float32)


class PrivateQuantile(Quantile):
    """Private adaptive clipping (Andrew et al. 2021). Each client adds ±½ to a noisy count, paid for by the same z."""

    def __init__(self, initial: float, options: PrivateQuantileTracking, expected: float, seed: int) -> None:
        super().__init__("clipping_radius", initial, options)
        self._given_noise = options.count_noise
        self._expected = expected
        self._seed = seed

    def count_noise(self, state: State) -> float:
        # The paper's twentieth of the clients would use up all of z in a round of ten.
        multiplier: float = state["noise_multiplier"]
        return self._given_noise or max(self._expected / 20, multiplier)

    def update_multiplier(self, state: State) -> float:
        """The updates' noise multiplier, (z⁻² − (2σ_b)⁻²)^−½, with which they and the count cost what z alone would."""
        multiplier = state["noise_multiplier"]
        return float(multiplier / (1 - (multiplier / (2 * self.count_noise(state))) ** 2) ** 0.5)

    def share_within(self, state: State, round: int, within: int, asked: int) -> float:
        noise = stream(self._seed, "count noise", round).normal(0, self.count_noise(state))
        # Not held to [0, 1]: under heavy noise that would pull it towards ½, and the radius would drift for ever.
        return 0.5 + (within - asked / 2 + noise) / self._expected

    def start(self, state: State, plan: RunPlan) -> None:
        super().start(state, plan)
        least = state["noise_multiplier"] / 2
        if self.count_noise(state) <= least:
            raise InputError(
                f"privacy.adaptive_clipping.count_noise is {self._given_noise:g}, so the count alone would spend "
                f"the whole budget. It must be above half the noise multiplier, {least:g}."
            )


@dataclass
class CentralNoise(AggregationRule):
    """The aggregation rule of central privacy: the server adds noise to the sum of the clipped updates."""

    summing: MeanRule
    radius: float | PrivateQuantile
    expected: float
    seed: int

    def aggregator(self, state: State, round: int, asked: Mapping[int, float]) -> Aggregator[Any]:
        if isinstance(self.radius, PrivateQuantile):
            deviation = self.radius.update_multiplier(state) * state[self.radius.name]
        else:
            deviation = state["noise_multiplier"] * self.radius
        return NoisyMean(self.summing.sum(round, asked), deviation, self.expected, self.seed, round)

    def traffic(self, asked: int, down: int, up: int) -> tuple[int, int]:
        return self.summing.traffic(asked, down, up)


@dataclass(frozen=True)
class NoisyMean(Generic[Total]):
    """The aggregator of one round under central privacy: a sum plus noise, over the expected number of clients."""

    sum: Aggregator[Total]
    deviation: float
    expected: float
    seed: int
    round: int

    def zero(self) -> Total:
        return self.sum.zero()

    def accumulate(self, total: Total, client: int, value: Array, weight: float) -> Total:
        return self.sum.accumulate(total, client, value, 1.0)

    def merge(self, first: Total, second: Total) -> Total:
        return self.sum.merge(first, second)

    def report(self, total: Total) -> Array:
        exact = self.sum.report(total)
        noise = stream(self.seed, "central noise", self.round).normal(0, self.deviation, len(exact))
        return np.asarray((exact + noise) / self.expected, np.float32)
