"""What a client's own code has done with its task so far."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from fedloom.core.messages import ClientTask, Trained, Used
from fedloom.core.numeric import Array
from fedloom.training.local_optimizer import LocalOptimizer
from fedloom.training.work import WorkMeter


@dataclass
class Ledger:
    """The record of one task's training. All but the meter and `used` is of the model that is uploaded."""

    meter: WorkMeter
    kept: dict[str, Array] = field(default_factory=dict)
    """The part of the client's state that is not its method's own, such as its optimizer's."""
    used: Used = Used.NOTHING
    modules: int = 0
    """How many modules it has asked for."""
    steps: int | None = None
    rate: float | None = None
    """The mean rate of those steps, if a scheduler may have changed it."""
    losses: list[tuple[Tensor | float, int]] = field(default_factory=list)
    """The loss and the rows of each batch since the latest training began."""
    awaits_loss: bool = False
    _optimizer: LocalOptimizer | None = None

    @property
    def mean_loss(self) -> float:
        rows = sum(rows for _, rows in self.losses)
        return sum(float(loss) * rows for loss, rows in self.losses) / rows if rows else math.nan

    def add_fit(self, task: ClientTask, trained: Trained) -> None:
        """Record a training that one of the run's trainers did."""
        self._optimizer = None
        self.rate = None
        self.steps = task.steps
        self.losses = [(trained.loss, 1)]
        self.kept = self.kept | ClientTask.optimizer_entries(trained.optimizer_state)

    def begin_loop(self, optimizer: LocalOptimizer) -> None:
        self._optimizer = optimizer
        self.losses = []

    def add_loss(self, loss: Tensor, rows: int) -> None:
        """Record the first loss that is taken of a batch."""
        if self.awaits_loss:
            self.losses.append((loss.detach(), rows))
        self.awaits_loss = False

    def catch_up(self) -> None:
        """Record what the latest loop's optimizer has done so far."""
        optimizer = self._optimizer
        if optimizer and optimizer.steps:
            self.steps = optimizer.steps
            self.rate = optimizer.mean_rate
            self.kept = self.kept | ClientTask.optimizer_entries(optimizer.kept_state())
