"""What a worker needs to carry out a run's tasks."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from fedloom.aggregation.pipeline import Pipeline, StageOptions
from fedloom.aggregation.server_step import ServerOptions
from fedloom.aggregation.stage import RunPlan
from fedloom.core import user_code
from fedloom.core.errors import RunError, first_few
from fedloom.core.messages import ClientResult, ClientTask, FlatModel
from fedloom.core.numeric import Array
from fedloom.core.randomness import stream
from fedloom.core.user_errors import error_context
from fedloom.data.options import DataOptions
from fedloom.data.own_rows import with_own_rows
from fedloom.data.ragged import is_ragged
from fedloom.data.shards import SPLITS, Shards, Split, open_shards
from fedloom.storage.store import Store
from fedloom.training.checks import check_model, check_new_model
from fedloom.training.choice import choose_trainer
from fedloom.training.client import Client
from fedloom.training.initial import initial_module
from fedloom.training.isolation import is_available, isolated
from fedloom.training.layout import WeightLayout
from fedloom.training.local_task import LocalTask
from fedloom.training.methods import MethodRunner
from fedloom.training.missing_values import check_missing_values
from fedloom.training.model_options import Model
from fedloom.training.options import TrainOptions
from fedloom.training.packing import FrozenFile, pack_model, stored_parameters, unpack_model
from fedloom.training.pretrained.text import encoder_for, open_encoded
from fedloom.training.roles import TensorRoles
from fedloom.training.setup import Loss, Trainer, TrainingSetup
from fedloom.training.weights import as_flat

# The names of a client's local tensors in its state. Checkpoints hold them.
_LOCAL_WEIGHTS, _LOCAL_BUFFERS = "local/weights", "local/buffers"


class RunOptions(StageOptions, Protocol):
    """The sections of an experiment that the model stores and the workers read."""

    @property
    def data(self) -> DataOptions: ...
    @property
    def model(self) -> Model: ...
    @property
    def train(self) -> TrainOptions: ...
    @property
    def server(self) -> ServerOptions: ...

    def references(self) -> list[str]: ...


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """The small values from which the driver and each worker build the same context."""

    options: RunOptions
    plan: RunPlan
    shards_url: str
    pools_clients: bool
    """Whether all rows belong to one client, as under the Centralized baseline."""
    device: str

    def open_shards(self) -> Shards:
        """The shards as the model takes them: any text is turned into ids."""
        encoder = encoder_for(self.options.data.source, self.options.model)
        return open_encoded(self.shards_url, encoder) if encoder else open_shards(self.shards_url)


class WorkerContext:
    """A run's model, data, stages and trainer. It travels to each worker once, and builds its parts on first use."""

    _is_drivers = False

    def __init__(
        self, settings: RunSettings, module: nn.Module, roles: TensorRoles, client: Client | None = None
    ) -> None:
        self.settings, self.roles, train, self._is_drivers = settings, roles, settings.options.train, True
        loss = user_code.load(train.loss) if train.loss else None
        augmentations = [each.build() for each in train.augment if each.type == "python"]
        self._packed = pack_model(module, _UsersCode(loss, augmentations, client), settings.options.references())
        # A copy, as the workers have: a factory may hand out the same module again.
        self._unpacked = unpack_model(self._packed, dict(module.named_parameters()))

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("settings", "roles", "_packed", "_frozen_file")}

    @property
    def options(self) -> RunOptions:
        return self.settings.options

    @cached_property
    def shards(self) -> Shards:
        shards = self.settings.open_shards()
        return _pooled(shards) if self.settings.pools_clients else shards

    @cached_property
    def held_out(self) -> dict[str, Split]:
        """The rows that models are scored on: `test`, `validation` and, under that attack, `backdoor`."""
        shards, attack = self.shards, self.pipeline.attack
        triggered = attack.triggered_rows(shards.test) if attack else None
        splits = {"test": shards.test, "validation": shards.validation, "backdoor": triggered}
        return {name: split for name, split in splits.items() if split}

    @cached_property
    def owned_shards(self) -> Shards:
        """The shards, in which held-out rows that are common to all have been dealt out to the clients."""
        data = self.options.data
        return with_own_rows(self.shards, self.options.seed if data.seed is None else data.seed)

    @cached_property
    def setup(self) -> TrainingSetup:
        setup = self._setup_on(*self._unpacked)
        self._initial = FlatModel(*setup.layout.read(setup.module)) if self.roles.local else None
        return setup

    @cached_property
    def methods(self) -> MethodRunner:
        """What runs the client method, or the standard one where there is none."""

        def copy_setup() -> TrainingSetup:
            return self._setup_on(*unpack_model(self._packed, dict(self.setup.module.named_parameters())))

        @functools.cache
        def trainer_for(is_personal: bool) -> Trainer:
            # A personal model never leaves its client, so it needs no noise.
            needs_another = is_personal and self.options.privacy.type == "example"
            return (self.choose_trainer(self.setup, is_private=False) if needs_another else self.chosen_trainer)[0]

        return MethodRunner(self.client or Client(), self.setup, self.roles.head, trainer_for, copy_setup)

    @property
    def client(self) -> Client | None:
        return self._unpacked[1].client  # type: ignore[no-any-return]

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.options, self.settings.plan, self.setup, self.shards.train.sizes)

    @cached_property
    def chosen_trainer(self) -> tuple[Trainer, str]:
        """The trainer, and the reason for it."""
        return self.choose_trainer(self.setup)

    def choose_trainer(self, setup: TrainingSetup, is_private: bool = True) -> tuple[Trainer, str]:
        privacy = self.options.privacy
        radius = privacy.clipping_radius if is_private and privacy.type == "example" else None
        return choose_trainer(setup, radius, is_pretrained=self.options.model.type == "huggingface")

    def initial_model(self, is_new: bool) -> FlatModel:
        """On the driver, before any training: check that the model fits the data, and return its first values."""
        self._check(self.setup, is_new)
        layout = self.setup.layout
        weights, buffers = layout.read(self.setup.module)
        return FlatModel(weights[: layout.shared.size], buffers[: len(layout.shared.is_counter)])

    def _check(self, setup: TrainingSetup, is_new: bool) -> None:
        """A run that was stored is not held to what only a new one is refused for, so that it still opens."""
        if is_new:
            check_new_model(setup, self.shards.train, trains_rows_alone=self.options.privacy.type == "example")
            check_missing_values(setup, self.shards)
        else:
            check_model(setup, self.shards.train)

    def draw_model(self, seed: int) -> FlatModel:
        """The shared part of the model's first values under this seed."""
        return FlatModel(*self.setup.layout.shared.read(initial_module(self.options.model, self.shards.spec, seed)))

    def with_local_tensors(self, model: FlatModel, state: Mapping[str, Array] = {}) -> FlatModel:
        """A shared model with a client's local tensors behind it: those in its state, or else their first values."""
        if not self.setup.layout.local:
            return model
        assert self._initial
        weights, buffers, correction = model
        own_weights = state.get(_LOCAL_WEIGHTS, self._initial.weights[len(weights) :])
        own_buffers = state.get(_LOCAL_BUFFERS, self._initial.buffers[len(buffers) :])
        padded = None if correction is None else np.pad(correction, (0, len(own_weights)))
        return FlatModel(np.concatenate([weights, own_weights]), np.concatenate([buffers, own_buffers]), padded)

    def with_local_data(self, task: ClientTask, shards: Shards | None = None) -> ClientTask:
        """The task with all that does not travel filled in: its rows, its local weights, its rate and the seed.

        `shards` are those of its client, if that is none of the run's own.
        """
        train, attack, options = (shards or self.shards).train, self.pipeline.attack, self.options.train
        rows = slice(train.offsets[task.client], train.offsets[task.client + 1])
        x, y = train.x[rows], train.y[rows]
        if attack and not shards:
            x, y = attack.training_rows(task.client, x, y)
        return dataclasses.replace(
            task,
            **self.with_local_tensors(FlatModel(task.weights, task.buffers, task.correction), task.state)._asdict(),
            x=x,
            y=y,
            learning_rate=options.learning_rate(task.sent_round),
            proximal_mu=options.proximal_mu,
            seed=self.options.seed,
        )

    def train(self, tasks: Sequence[ClientTask]) -> list[ClientResult]:
        """Train a cohort's loaded tasks. Local tensors go into each client's state, and only the shared ones remain."""
        if not (self.client or self.roles.local):
            return self.chosen_trainer[0].train(tasks)
        return self.methods.run(tasks, self._train_client)

    def _train_client(self, client: Client, task: LocalTask) -> ClientResult:
        trained = task._as_weights(client.train(task))
        result, shared = task._result(trained), self.setup.layout.shared
        if self.roles.local:
            weights, buffers, _ = as_flat(trained)
            own_weights, own_buffers = weights[shared.size :].copy(), buffers[len(shared.is_counter) :].copy()
            result.state |= {_LOCAL_WEIGHTS: own_weights, _LOCAL_BUFFERS: own_buffers}
            result.delta, result.buffers = result.delta[: shared.size], buffers[: len(shared.is_counter)]
            result.usable = bool(np.isfinite(own_weights).all())
        return result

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

    @property
    def _store(self) -> Store:
        return Store(self.settings.shards_url.rpartition("/shards/")[0])

    def _setup_on(self, module: nn.Module, own: "_UsersCode") -> TrainingSetup:
        stands_in = not is_available(self.settings.device)
        if stands_in and not self._is_drivers:
            raise RunError(f"--device {self.settings.device}: a worker's torch finds no such GPU. Use --device cpu.")
        device, shards = torch.device("cpu" if stands_in else self.settings.device), self.shards
        layout = WeightLayout.of(module.to(device), self.roles.frozen_buffers, self.roles.local)
        if isinstance(own.loss, nn.Module):
            own.loss.to(device)
        train = self.options.train
        return TrainingSetup(
            module,
            layout,
            own.loss,
            train,
            shards.spec,
            shards.divisor,
            device,
            own.augmentations,
            shards.normalization,
            is_ragged(shards.train.x),
            stands_in,
        )

    @cached_property
    def _frozen_file(self) -> FrozenFile | None:
        parameters = {
            name: each for name, each in stored_parameters(self.setup.module).items() if not each.requires_grad
        }
        if self._initial:
            layout = self.setup.layout
            first = zip(layout.weights, layout.split(self._initial.weights), strict=True)
            parameters |= {slot.name: each.clone() for slot, each in first if slot.name in layout.local}  # type: ignore[misc]
        return FrozenFile.save(parameters, self._store) if parameters else None

    @cached_property
    def _unpacked(self) -> tuple[nn.Module, Any]:
        """The module and the user's code, unpickled on a worker. The driver has them from the start."""
        return unpack_model(self._packed, self._frozen_file.load(self._store) if self._frozen_file else {})


class _UsersCode(NamedTuple):
    """What travels to the workers with the model."""

    loss: Loss | None
    augmentations: list[Any]
    client: Client | None


def stayed_finite(buffers: Array, sent: Array) -> bool:
    """Whether training left every buffer finite. Entries that were infinite when sent, as in a mask, are allowed."""
    return not buffers.size or bool((np.isfinite(buffers) | (buffers == sent) | np.isnan(sent)).all())


def _pooled(shards: Shards) -> Shards:
    splits = {name: getattr(shards, name) for name in SPLITS}
    pooled = {name: dataclasses.replace(each, offsets=each.offsets[[0, -1]]) for name, each in splits.items()}
    return dataclasses.replace(shards, **pooled)
