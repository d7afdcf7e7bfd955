"""The base class of the model stores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedloom.core.errors import InputError
from fedloom.core.executor import Executor, Handle
from fedloom.core.messages import ClientResult, ClientTask, FlatModel
from fedloom.core.numeric import Array
from fedloom.core.state import RunState
from fedloom.model_stores.tables import EmbeddingTable
from fedloom.model_stores.worker import WorkerContext
from fedloom.storage.store import Store
from fedloom.training.scoring import Scores


class ModelStore(ABC):
    """Owns the global model: it has clients train it, and it steps, scores and exports it.

    What to do with a round's updates is the strategy's choice, whichever store it runs on.
    """

    def __init__(
        self, context: WorkerContext, state: RunState, executor: Executor, tables: Sequence[EmbeddingTable]
    ) -> None:
        self.context, self.state, self.executor, self.tables = context, state, executor, tables
        self.shared_context = executor.share(context)

    @abstractmethod
    def open_round(self) -> None:
        """Forget the updates of the last round."""

    @abstractmethod
    def traffic(self, client: int, asked: int) -> tuple[int, int]:
        """The bytes down and up of one client's task, where `asked` are sent together."""

    @abstractmethod
    def train_client(self, task: ClientTask, expected: Callable[[], list[ClientTask]]) -> ClientResult:
        """The result of a task that is due. If it has yet to train, all the `expected` tasks train with it.

        The store may already have added its update to the round's aggregate.
        """

    def train_now(self, tasks: Sequence[ClientTask], all_count: bool) -> list[ClientResult]:
        """Train tasks that were just sent, to learn their work. `train_client` later gives the same results.

        `all_count` says that the round will use every upload, however late. Only the dense store runs client methods.
        """
        raise NotImplementedError

    def add(self, client: int, update: Array, weight: float) -> None:
        """Add an update to the round's aggregate. Only a store that hands out updates is asked to."""
        raise NotImplementedError

    def training_losses(self, tasks: Sequence[ClientTask]) -> list[float]:
        """The mean loss of each task's model on its client's training rows."""
        raise InputError("strategy.selection asks for losses, which need the whole model. Remove server.shards.")

    @abstractmethod
    def aggregate(self, total_weight: float | None) -> Any:
        """The round's aggregate, in a form that `step` takes."""

    @abstractmethod
    def step(self, change: Any) -> None:
        """Move the model by one step of the server optimizer."""

    @abstractmethod
    def score(self, model: FlatModel, split: str, most_parts: int, keep_outputs: bool) -> list[Handle[Scores]]:
        """Start scoring a model on a held-out split, in consecutive parts."""

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def export(self, file: Path) -> str:
        """Write the weights as safetensors, and return their hash."""

    def metrics(self) -> dict[str, float]:
        """More columns for the history."""
        return {"rows_touched": sum(map(len, self.rows_used().values()))} if self.tables else {}

    def save(self, checkpoint: Store) -> None:  # noqa: B027
        """Add to a checkpoint what the run's state does not hold."""

    def close(self) -> None:  # noqa: B027
        """Free what the workers hold."""

    def rows_used(self) -> dict[str, Array]:
        """The rows of each embedding table that this round's applied uploads have trained."""
        if not self.tables:
            return {}
        x = self.inputs_of([row.client for row in self.state.current_round.uploads if row.outcome == "applied"])
        return {table.parameter: table.rows_used(x) for table in self.tables}

    def inputs_of(self, clients: Sequence[int]) -> Array:
        train = self.context.shards.train
        return np.concatenate([train.x[:0], *(train.x[train.offsets[k] : train.offsets[k + 1]] for k in clients)])
