"""The protocol of the stages: all that happens to an update between local training and the server's step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fedloom.aggregation.aggregators import Aggregator, Mean, Sum
from fedloom.core.messages import ClientResult, ClientTask
from fedloom.core.numeric import Array

Weighting = Literal["examples", "uniform"]
State = dict[str, Any]
"""What the stages keep between rounds, each under keys of its own. Checkpoints store those keys."""


@dataclass(frozen=True)
class RunPlan:
    """What the stages are told of the strategy and of the limits, before the first round."""

    usual_uploads: int | None = None
    """How many uploads a round takes when nobody fails. Unknown under a user's strategy."""
    most_from_one_client: int = 1
    """The most uploads that one client can make in a round."""
    fraction: float = 1.0
    """The share of the clients that a round needs."""
    draws_uniformly: bool = True
    """If not, a client may be chosen in every round, and sampling amplifies no privacy."""
    among_peers: bool = False
    round_limit: int | None = None
    epsilon_limit: float | None = None


@dataclass(frozen=True)
class Turnout:
    """How many clients the stages will see together, when nobody fails."""

    updates: int | None
    """How many updates a round combines. It is unknown under a user's `on_upload`."""
    asked: int
    """How many clients a synchronous round asks, which is more under over-selection."""
    at_work: int
    """About how many clients train at the same time."""


class Stage:
    """One step that updates pass through, such as clipping. Each hook does nothing until it is overridden.

    The driver and every worker build their own, so it holds only what follows from the options.
    """

    # On a worker.

    def process(self, cohort: Sequence[tuple[ClientTask, ClientResult]]) -> None:
        """Change a cohort's usable results in place."""
        for task, result in cohort:
            self.apply(task, result)

    def apply(self, task: ClientTask, result: ClientResult) -> None:
        """Change one result in place, for a stage that takes each on its own."""

    # On the driver.

    def start(self, state: State, plan: RunPlan) -> None:
        """Fill in a new run's state, or refuse the run with an InputError."""

    def check(self, turnout: Turnout) -> None:
        """Refuse a new run, with an InputError, in which so few clients would leave this stage nothing to do."""

    def thresholds(self, state: State) -> dict[str, float]:
        """The settings that a task sent now carries to the client."""
        return {}

    def observe(self, state: State, client: int, outcome: str, measurements: Mapping[str, float]) -> None:
        """Called as each task ends. Only a task that reached this stage has its measurements."""

    def close_round(self, state: State, round: int, aggregate: Array | None) -> None:
        """Called as each round ends, with its aggregate if it had one."""

    def metrics(self, state: State) -> dict[str, float]:
        """The columns that this stage adds to the history."""
        return {}


class RejectNonFinite(Stage):
    """The stage that marks a result as unusable if its update or its arrays hold a NaN or an infinity."""

    def apply(self, task: ClientTask, result: ClientResult) -> None:
        result.usable = all(np.isfinite(each).all() for each in (result.delta, *result.arrays.values()))


class CountingStage(Stage):
    """A stage that measures a count on each update, and reports the running total under the same name."""

    counter: str

    def start(self, state: State, plan: RunPlan) -> None:
        state[self.counter] = 0

    def observe(self, state: State, client: int, outcome: str, measurements: Mapping[str, float]) -> None:
        state[self.counter] += int(measurements.get(self.counter, 0))

    def metrics(self, state: State) -> dict[str, float]:
        return {self.counter: state[self.counter]}


class AggregationRule(Stage, ABC):
    """The last stage, which makes one vector of a round's updates."""

    @abstractmethod
    def aggregator(self, state: State, round: int, asked: Mapping[int, float]) -> Aggregator[Any]:
        """The aggregator of one round, whose clients so far have these weights. It may travel to the workers."""

    def traffic(self, asked: int, down: int, up: int) -> tuple[int, int]:
        """The bytes down and up of one of `asked` clients, given those of the weights and of the update."""
        return down, up


class MeanRule(AggregationRule):
    """A weighted mean, made from a sum that central privacy can take over."""

    @abstractmethod
    def sum(self, round: int, asked: Mapping[int, float]) -> Aggregator[Any]: ...

    def aggregator(self, state: State, round: int, asked: Mapping[int, float]) -> Aggregator[Any]:
        return Mean(self.sum(round, asked))


@dataclass
class PlainMean(MeanRule):
    """The default aggregation rule: the weighted mean of updates that the server may see."""

    size: int

    def sum(self, round: int, asked: Mapping[int, float]) -> Aggregator[Any]:
        return Sum(self.size)
