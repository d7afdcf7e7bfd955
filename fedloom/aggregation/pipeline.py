"""The stages between a client's training and the server's step, as the engine sees them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedloom.aggregation.primitive import Aggregator, Mean, Sum
from fedloom.numeric import Array
from fedloom.options.experiment import Experiment
from fedloom.training.protocol import Problem

PipelineState = dict[str, Any]
"""What the stages keep between rounds. It is part of the run's state."""


@dataclass
class Update:
    """A client's update on its way through the client's stages, which may change it in place."""

    client: int
    delta: Array
    memory: dict[str, Array]
    """What the client keeps for its next task, if this upload is applied. Replace its arrays, never edit them."""
    thresholds: Mapping[str, float]
    random: Callable[[str], np.random.Generator]
    notes: dict[str, float] = field(default_factory=dict)
    """Measurements for `Pipeline.observe`."""
    usable: bool = True


class Pipeline:
    """It holds only what follows from the options, so the driver and each worker build their own."""

    sampling_rate: float | None = None
    """Set where the clients must be drawn by Poisson sampling, and a round steps even with no upload."""

    def __init__(self, options: Experiment, problem: Problem, examples: Array) -> None:
        self.size = problem.layout.size
        self.buffer_bytes = problem.layout.buffer_bytes
        uniform = options.aggregation.weighting == "uniform"
        self.client_weights = np.ones(len(examples)) if uniform else examples.astype(np.float64)

    # On a worker.

    def targets(self, client: int, y: Array) -> Array:
        """The targets that the client trains on."""
        return y

    def process(self, updates: Sequence[Update]) -> None:
        """Take a cohort's updates through the client's stages."""
        for update in updates:
            update.usable = bool(np.isfinite(update.delta).all())

    # On the driver.

    def initial_state(self) -> PipelineState:
        """Called once on a new run, and the place to refuse one with an InputError."""
        return {}

    def colludes(self, client: int) -> bool:
        """Clients that do are put in one cohort, so that `process` sees their updates together."""
        return False

    def thresholds(self, state: PipelineState) -> Mapping[str, float]:
        """What a task sent now carries to the client's stages."""
        return {}

    def traffic(self, asked: int) -> tuple[int, int]:
        """Bytes down and up for one of `asked` tasks that are sent together."""
        model_bytes = 4 * self.size + self.buffer_bytes
        return model_bytes, model_bytes

    def aggregator(self, state: PipelineState, round: int, asked: Mapping[int, float]) -> Aggregator[Any]:
        """For one round, whose clients so far have these weights. It travels to the workers."""
        return Mean(Sum(self.size))

    def observe(self, state: PipelineState, client: int, outcome: str, notes: Mapping[str, float]) -> None:
        """Told of every task as it ends. Only one that was trained has notes."""

    def close_round(self, state: PipelineState, round: int, aggregate: Array | None) -> None:
        """Told of every round as it ends, with what its aggregator reported, if anything."""

    def is_spent(self, state: PipelineState) -> bool:
        """Whether one more round could pass `stop.epsilon`."""
        return False

    def metrics(self, state: PipelineState) -> dict[str, float]:
        return {}
