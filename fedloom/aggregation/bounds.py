"""The stages that bound an update's size: zeroing and clipping. A bound is fixed, or tracks a quantile of the norms.

The tracking is from Andrew et al. 2021, "Differentially Private Learning with Adaptive Clipping". Each client says
whether its norm was within Q. With b the share that were:  Q ← Q exp(−η (b − target)).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from fedloom.aggregation.stage import CountingStage, RunPlan, Stage, State
from fedloom.core.messages import ClientResult, ClientTask
from fedloom.core.numeric import Array, l2_norm
from fedloom.core.options import Options


class QuantileTracking(Options):
    """A threshold Q follows a quantile of the norms: Q ← Q exp(−rate × (share of norms within Q − target))."""

    target_quantile: float = Field(0.8, gt=0, lt=1, description="The share of updates that should lie within Q.")
    learning_rate: float = Field(0.2, gt=0, le=10, description="How fast Q moves.")

    traits = ("adaptive bound",)


class Quantile(Stage):
    """The stage that tracks Q. It is called `name` in the state, in each task's thresholds and in the history."""

    def __init__(self, name: str, initial: float, options: QuantileTracking) -> None:
        self.name = name
        self.initial = initial
        self.options = options
        self._within = f"{name}/within"
        self._asked = f"{name}/asked"

    def compare(self, task: ClientTask, result: ClientResult, norm: float) -> float:
        """On the client: note how the norm compares with the Q that the task was sent, and return that Q."""
        estimate = task.thresholds[self.name]
        result.measurements[self._within] = float(norm <= estimate)
        return estimate

    def share_within(self, state: State, round: int, within: int, asked: int) -> float | None:
        return within / asked if asked else None

    def start(self, state: State, plan: RunPlan) -> None:
        state.update({self.name: self.initial, self._within: 0, self._asked: 0})

    def thresholds(self, state: State) -> dict[str, float]:
        return {self.name: state[self.name]}

    def observe(self, state: State, client: int, outcome: str, measurements: Mapping[str, float]) -> None:
        if outcome == "applied":
            state[self._within] += int(measurements[self._within])
            state[self._asked] += 1

    def close_round(self, state: State, round: int, aggregate: Array | None) -> None:
        share = self.share_within(state, round, state[self._within], state[self._asked])
        if share is not None:
            state[self.name] *= float(np.exp(-self.options.learning_rate * (share - self.options.target_quantile)))
        state[self._within] = 0
        state[self._asked] = 0

    def metrics(self, state: State) -> dict[str, float]:
        return self.thresholds(state)


@dataclass
class Zeroing(CountingStage):
    """The stage that zeroes an update with an outlying value. That keeps its weight, as in TensorFlow Federated."""

    bound: float | Quantile
    counter = "updates_zeroed"

    def apply(self, task: ClientTask, result: ClientResult) -> None:
        largest = float(np.abs(result.delta).max())
        if isinstance(self.bound, Quantile):
            quantile = self.bound.compare(task, result, largest)
            threshold = 2 * quantile + 1
        else:
            threshold = self.bound
        if largest > threshold:
            result.delta.fill(0)
            result.measurements[self.counter] = 1


@dataclass
class Clipping(CountingStage):
    """The stage that bounds an update's norm: Δ ← Δ / max(1, ‖Δ‖ / R)."""

    bound: float | Quantile
    counter = "updates_clipped"

    def apply(self, task: ClientTask, result: ClientResult) -> None:
        norm = l2_norm(result.delta)
        radius = self.bound.compare(task, result, norm) if isinstance(self.bound, Quantile) else self.bound
        if norm > radius:
            # In float64, since the factor of a huge update underflows float32 and comes out too large.
            np.multiply(result.delta, radius / norm, out=result.delta, dtype=np.float64)
            result.measurements[self.counter] = 1


class FixedZeroing(Options):
    """An update with a value beyond ±threshold becomes zero."""

    type: Literal["fixed"] = "fixed"
    threshold: float = Field(gt=0, description="The largest absolute value that an update may hold.")

    def bound(self) -> float:
        return self.threshold


class AdaptiveZeroing(QuantileTracking):
    """An update with a value beyond ±(2Q + 1) becomes zero, where Q tracks the updates' largest values."""

    type: Literal["adaptive"] = "adaptive"
    initial: float = Field(10.0, gt=0, description="Q in the first round.")
    target_quantile: float = Field(0.98, gt=0, lt=1, description="The share of updates that should lie within Q.")
    learning_rate: float = Field(math.log(10), gt=0, le=10, description="How fast Q moves.")

    def bound(self) -> Quantile:
        return Quantile("zeroing_quantile", self.initial, self)


class FixedClipping(Options):
    """An update longer than the radius is scaled down to it."""

    type: Literal["fixed"] = "fixed"
    radius: float = Field(gt=0, description="The largest L2 norm, over all parameters.")

    def bound(self) -> float:
        return self.radius


class AdaptiveClipping(QuantileTracking):
    """Clipping at a radius Q that tracks the updates' norms (Andrew et al. 2021)."""

    type: Literal["adaptive"] = "adaptive"
    initial: float = Field(1.0, gt=0, description="Q in the first round.")

    def bound(self) -> Quantile:
        return Quantile("clipping_radius", self.initial, self)
