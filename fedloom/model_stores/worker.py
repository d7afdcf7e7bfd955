"""What a worker needs to carry out a run's tasks."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedloom.aggregation.pipeline import Pipeline
from fedloom.core.caching import cached_property
from fedloom.core.errors import first_few
from fedloom.core.messages import ClientTask, FlatModel
from fedloom.core.numeric import Array
from fedloom.core.randomness import stream
from fedloom.core.user_errors import error_context
from fedloom.data.own_rows import with_own_rows
from fedloom.data.shards import Shards, Split
from fedloom.model_stores.architecture import Architecture
from fedloom.model_stores.settings import RunOptions, RunSettings
from fedloom.training.isolation import isolated
from fedloom.training.setup import TrainingSetup


class WorkerContext:
    """A run's architecture, rows and stages. It travels to each worker once."""

    def __init__(self, settings: RunSettings, architecture: Architecture) -> None:
        self.settings = settings
        self.architecture = architecture

    def __getstate__(self) -> dict[str, Any]:
        return {"settings": self.settings, "architecture": self.architecture}

    @property
    def options(self) -> RunOptions:
        return self.settings.options

    @property
    def shards(self) -> Shards:
        return self.settings.shards

    @property
    def setup(self) -> TrainingSetup:
        return self.architecture.setup

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.options, self.settings.plan, self.setup, self.shards.train.sizes, self.architecture.attack)

    @cached_property
    def held_out(self) -> dict[str, Split]:
        """The rows that models are scored on: `test`, `validation` and, under that attack, `backdoor`."""
        attack = self.pipeline.attack
        triggered = attack.triggered_rows(self.shards.test) if attack else None
        splits = {"test": self.shards.test, "validation": self.shards.validation, "backdoor": triggered}
        return {name: split for name, split in splits.items() if split}

    @cached_property
    def owned_shards(self) -> Shards:
        """The shards, in which held-out rows that are common to all have been dealt out to the clients."""
        data = self.options.data
        return with_own_rows(self.shards, self.options.seed if data.seed is None else data.seed)

    def training_rows(self, client: int) -> tuple[Array, Array]:
        """The inputs and targets that a client trains on: those of the shards, as its attack may have changed them."""
        x, y = _rows_of(self.shards.train, client)
        attack = self.pipeline.attack
        return attack.training_rows(client, x, y) if attack else (x, y)

    def inputs_of(self, clients: Sequence[int]) -> Array:
        """The training inputs of these clients, joined."""
        train = self.shards.train
        return np.concatenate([train.x[:0], *(_rows_of(train, client)[0] for client in clients)])

    def loaded(self, task: ClientTask, newcomers: Shards | None = None) -> ClientTask:
        """The task with all that does not travel filled in: its rows, its local weights, its rate and the seed.

        `newcomers` are the shards of its client, if that is none of the run's own.
        """
        x, y = _rows_of(newcomers.train, task.client) if newcomers else self.training_rows(task.client)
        model = self.architecture.with_local_tensors(FlatModel(task.weights, task.buffers, task.correction), task.state)
        train = self.options.train
        return dataclasses.replace(
            task,
            **model._asdict(),
            x=x,
            y=y,
            learning_rate=train.learning_rate(task.sent_round),
            proximal_mu=train.proximal_mu,
            seed=self.options.seed,
        )

    @contextlib.contextmanager
    def training(self, tasks: Sequence[ClientTask]) -> Iterator[None]:
        """Isolate the training of these tasks, and name them in any error."""
        where = f"the training of clients {first_few(task.client for task in tasks)} in round {tasks[0].sent_round}"
        with isolated(self.setup.device), self.setup.layout.fixed, np.errstate(all="ignore"), error_context(where):
            yield

    @contextlib.contextmanager
    def scoring(self, split: str, rows: slice) -> Iterator[None]:
        """Isolate and seed the scoring of these rows, since a model may draw at random even in evaluation mode."""
        with isolated(self.setup.device), self.setup.layout.fixed, error_context(f"the scoring of the {split} rows"):
            self.setup.seed(stream(self.options.seed, f"{split} scores", repeat=rows.start))
            yield


def _rows_of(split: Split, client: int) -> tuple[Array, Array]:
    rows = slice(split.offsets[client], split.offsets[client + 1])
    return split.x[rows], split.y[rows]


def stayed_finite(buffers: Array, sent: Array) -> bool:
    """Whether training left every buffer finite. Entries that were infinite when sent, as in a mask, are allowed."""
    return not buffers.size or bool((np.isfinite(buffers) | (buffers == sent) | np.isnan(sent)).all())
