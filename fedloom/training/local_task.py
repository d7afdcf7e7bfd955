"""A task as a client method sees it. This is public, as `fedloom.LocalTask`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.core.errors import InputError, first_few
from fedloom.core.messages import ClientResult, ClientTask, Used
from fedloom.core.numeric import Array
from fedloom.core.options import matching
from fedloom.training.client_state import as_array, decode_state, encode_state, without_own
from fedloom.training.features import outputs_and_features
from fedloom.training.isolation import widest_float
from fedloom.training.local_optimizer import LocalOptimizer
from fedloom.training.objectives import main_output
from fedloom.training.plain import load_batches, shuffled_batches
from fedloom.training.scoring import needs_outputs_for_loss, score
from fedloom.training.setup import Inputs, TrainingSetup, call_model
from fedloom.training.weights import Weights, as_flat, as_weights
from fedloom.training.work import WorkMeter

Model = Mapping[str, Tensor] | nn.Module
BatchLoss = Callable[[nn.Module, Any, Tensor], Tensor]


class Worker(Protocol):
    """What a task needs of the worker that runs it."""

    setup: TrainingSetup
    head: frozenset[str]

    def fit(self, task: ClientTask, is_personal: bool) -> ClientResult:
        """Train with the run's trainer, together with the other clients of the cohort."""

    def borrow_module(self) -> TrainingSetup:
        """The setup on a module that nobody else is using."""


class LocalTask:
    """One client's task: its model, its rows and its state, with three depths at which to train.

    `fit` is the usual training, and runs on the fast trainers. `fit(loss=…)` takes your own loss.
    `model`, `batches` and `optimizer` are the parts of a loop of your own.
    """

    def __init__(self, task: ClientTask, worker: Worker, meter: WorkMeter) -> None:
        self._task = task
        self._worker = worker
        self._setup = worker.setup
        self._meter = meter
        self.client = task.client
        self.round = task.sent_round
        self.examples = len(task.y)
        self.head = worker.head
        """The names of the head's parameters and buffers."""
        self.state = decode_state(task.state, self._setup)
        """What the client keeps between its tasks. A change is kept only if this task's upload is applied."""
        self._kept = without_own(task.state)
        self._used = Used(0)
        self._models = 0
        self._optimizer: LocalOptimizer | None = None
        """The latest one of the model that is uploaded."""
        self._sent: dict[str, Array] = {}
        self._metrics: dict[str, float] = {}
        self._steps: int | None = None
        self._rate: float | None = None
        self._losses: list[tuple[Tensor | float, int]] = []
        """The loss and the rows of each batch since the uploaded model's latest training began."""
        self._awaits_loss = False

    # What the client has.

    @property
    def learning_rate(self) -> float:
        """The rate of the round that sent the task."""
        self._used |= Used.RATE
        return self._task.learning_rate

    @cached_property
    def weights(self) -> Weights:
        """The model that the server sent, with this client's local parameters."""
        return as_weights(self._setup.layout, self._task.weights.copy(), self._task.buffers.copy(), self._setup.device)

    @cached_property
    def received(self) -> dict[str, Tensor]:
        """The arrays that the strategy gave `server.send` for this client."""
        return {name: torch.tensor(each, device=self._setup.device) for name, each in self._task.arrays.items()}

    @cached_property
    def targets(self) -> Tensor:
        """The targets of all its training rows."""
        self._used |= Used.ROWS
        return self._setup.targets(self._task.y)

    def class_numbers(self, targets: Tensor) -> Tensor:
        """Targets as class numbers, if the data gives classes in another way: one-hot, as floats, or as −1 and 1."""
        return self._setup.target_view.plain(targets)

    def unflatten(self, weights: Tensor, buffers: Tensor | None = None) -> Weights:
        """Flat vectors like `server.weights` and `server.buffers`, by name. What they lack is as in `task.weights`."""
        named, shared = self.weights | {}, self._setup.layout.shared
        named.vector[: shared.size] = weights
        if buffers is not None:
            named._buffers[: len(shared.is_counter)] = buffers
        return named

    def mean_loss(self, weights: Model) -> float:
        """The run's loss of these weights over all the training rows, in evaluation mode."""
        setup = self._setup
        setup.layout.write(setup.module, *as_flat(self._as_weights(weights))[:2])
        self._used |= Used.ROWS
        y = self._task.y
        scores = score(setup, self._task.x, y, needs_outputs_for_loss(setup, y), in_own_units=False)
        return scores.loss(setup, y, in_own_units=False)

    def random(self, purpose: str) -> np.random.Generator:
        """A generator keyed by the seed, the purpose, the round and the client."""
        return self._task.random(f"client: {purpose}")

    # What it sends.

    def send(self, **arrays: Tensor | Array | np.generic | float | Model) -> None:
        """Send the strategy arrays beside the update. They arrive in `upload.arrays`, and count as traffic.

        Weights and modules arrive as a flat vector like `server.weights`, followed by any local parameters.
        """
        for name, value in arrays.items():
            is_model = isinstance(value, Weights | nn.Module)
            array = as_array(self._as_weights(value).vector if is_model else value)  # type: ignore[arg-type]
            if array.dtype.kind not in "biuf":
                raise InputError(
                    f"task.send: {name} is a {type(value).__name__}. Send numbers, arrays, tensors or weights."
                )
            self._sent[name] = array

    def report(self, **metrics: float) -> None:
        """Add to the history: each becomes `client_NAME`, the mean over a round's applied uploads."""
        self._metrics |= {name: float(value) for name, value in metrics.items()}

    # Training.

    def fit(
        self,
        weights: Model,
        *,
        toward: Model | None = None,
        strength: float = 1.0,
        loss: BatchLoss | None = None,
        only: Collection[str] | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        personal: bool = False,
    ) -> Weights:
        """Train from `weights` as the `train` options say, and return the trained weights.

        `toward` adds strength × (x − toward) to each gradient. `loss(model, inputs, targets)` replaces the loss.
        `only` has patterns, as in `model.local`, of the parameters to train.
        A `personal` model is one that is not uploaded: FedProx, the strategy's
        correction, the kept optimizer state and `train_loss` are not for it.
        """
        start = self._as_weights(weights)
        task = self._training_task(start, personal, self._count_steps(epochs, steps))
        if toward is not None:
            # strength (x − toward) = strength (x − start) + strength (start − toward)
            offset = (start.vector - self._as_weights(toward).vector).detach().mul_(strength).cpu().numpy()
            correction = offset if task.correction is None else offset + task.correction
            task = replace(task, correction=correction, proximal_mu=task.proximal_mu + strength)
        if loss or only is not None:
            return self._fit_in_a_loop(task, loss, only, personal)
        result = self._worker.fit(task, personal)
        self._meter.add_training(self._setup.options.count_rows(self.examples, task.steps))
        self._used |= Used.ROWS | Used.BATCHES | Used.RATE | Used.OPTIMIZER
        if not personal:
            self._optimizer = self._rate = None
            self._steps = task.steps
            self._losses = [(result.loss, 1)]
            self._kept = without_own(result.state)
        return as_weights(self._setup.layout, result.delta, result.buffers.copy(), self._setup.device)

    def model(self, weights: Model) -> nn.Module:
        """A module with these weights, in training mode. Each call gives another, which lasts until the task ends."""
        setup, flat = self._worker.borrow_module(), as_flat(self._as_weights(weights))
        setup.layout.write(setup.module, flat.weights, flat.buffers)
        setup.layout.fixed.seed(self._task.random(f"module {self._models}"))
        self._models += 1
        for parameter in setup.layout.parameters(setup.module):
            parameter.requires_grad_().grad = None
        return setup.train_mode()

    def weights_of(self, model: nn.Module) -> Weights:
        """A copy of a module's weights."""
        self._check_architecture(model)
        return as_weights(self._setup.layout, *self._setup.layout.read(model), self._setup.device)

    def load(self, model: nn.Module, weights: Weights) -> None:
        """Overwrite a module's parameters. Its buffers stay."""
        for slot, parameter in zip(self._setup.layout.weights, self._setup.layout.parameters(model), strict=True):
            parameter.detach().copy_(weights.vector[slot.span].view(slot.shape))

    def batches(self, *, epochs: int | None = None, steps: int | None = None) -> Iterator[tuple[Inputs, Tensor]]:
        """The inputs and targets of each step, shuffled and augmented. Every call gives the same batches."""
        return self._batches(self._count_steps(epochs, steps))

    def rows(self, batch_size: int = 256) -> Iterator[tuple[Inputs, Tensor]]:
        """All the training rows, in order and without augmentation, for a pass that only measures."""
        self._used |= Used.ROWS
        for start in range(0, self.examples, batch_size):
            rows = slice(start, start + batch_size)
            yield self._setup.inputs(self._task.x[rows]), self._setup.targets(self._task.y[rows])

    def optimizer(self, model: nn.Module, *, personal: bool = False, keep: bool = True) -> torch.optim.Optimizer:
        """torch's optimizer of `train.optimizer`, with gradient clipping, and with all that `fit` says of `personal`.

        Without `keep`, its steps are only a trial: they leave the kept optimizer state as it is.
        """
        task = self._training_task(self.weights_of(model), personal, None)
        return self._optimizer_for(model, task, personal or not keep).as_torch()

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """The run's loss. The first that is taken in each of `batches` counts for `train_loss`."""
        loss = self._setup.loss(outputs, targets)
        self._record(loss, len(targets))
        return loss

    def forward(self, model: nn.Module, inputs: Inputs) -> Any:
        """Call a model on a batch, be that a tensor or a dict of them."""
        return call_model(model, inputs)

    def logits(self, outputs: Any) -> Tensor:
        """The one of a model's outputs that is scored."""
        return main_output(outputs)  # type: ignore[no-any-return]

    def features(self, model: nn.Module, inputs: Inputs) -> tuple[Any, Tensor]:
        """A model's outputs, and its features [rows, width]: the input of its head."""
        return outputs_and_features(model, inputs, self.head)

    def gradient(self, model: nn.Module, inputs: Inputs, targets: Tensor) -> Weights:
        """The gradient of a batch's loss. It is also left in the parameters' `grad`, for an optimizer's step."""
        parameters = self._setup.layout.parameters(model)
        model.zero_grad()
        self.loss(call_model(model, inputs), targets).backward()
        parts = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in parameters]
        buffers = torch.zeros(
            len(self._task.buffers), dtype=widest_float(self._setup.device), device=self._setup.device
        )
        return Weights(self._setup.layout, torch.cat([part.flatten() for part in parts]), buffers)

    def set_gradient(self, model: nn.Module, gradient: Weights) -> None:
        """Put a gradient of your own making in the parameters' `grad`, for an optimizer's step."""
        for slot, parameter in zip(self._setup.layout.weights, self._setup.layout.parameters(model), strict=True):
            parameter.grad = gradient.vector[slot.span].view(slot.shape).clone()

    # For the worker.

    def _result(self, model: Model) -> ClientResult:
        """The task's result, over shared and local weights alike, if the method returns this model."""
        self._close_optimizer()
        if self._steps:
            self._used |= Used.UPLOADS_OPTIMIZER
        if self._task.correction is not None and self._steps is None:
            raise InputError(
                "The strategy corrects each local gradient, but the client trained without that. "
                "Train with task.fit, or step with task.optimizer(model)."
            )
        trained = as_flat(self._as_weights(model))
        rows = sum(rows for _, rows in self._losses)
        loss = sum(float(loss) * rows for loss, rows in self._losses) / rows if rows else np.nan
        state = self._kept | encode_state(self.state)
        delta = trained.weights - self._task.weights
        return ClientResult(
            delta,
            trained.buffers,
            loss,
            state,
            arrays=self._sent,
            metrics=self._metrics,
            steps=self._steps or self._meter.steps,
            learning_rate=self._rate,
            work=self._meter.rows,
            used=self._used if self._meter.has_trained else None,
        )

    def _at_rate(self, learning_rate: float) -> "LocalTask":
        return LocalTask(replace(self._task, learning_rate=learning_rate), self._worker, self._meter)

    def _check_architecture(self, model: nn.Module) -> None:
        layout = self._setup.layout
        found = dict(model.named_parameters()) | dict(model.named_buffers())
        for slot in (*layout.weights, *layout.buffers):
            tensor = found.get(slot.name)
            if tensor is None or tensor.shape != slot.shape:
                has = "has none" if tensor is None else f"has one of shape {tuple(tensor.shape)}"
                raise InputError(
                    f"The client's {type(model).__name__} is not of the run's architecture: the run's model has a "
                    f"{slot.name} of shape {slot.shape}, and it {has}. Start from task.model(task.weights)."
                )

    def _as_weights(self, model: Model) -> Weights:
        if isinstance(model, nn.Module):
            return self.weights_of(model)
        if not isinstance(model, Mapping):
            raise InputError(f"A client must give weights by name, or a module, not {type(model).__name__}.")
        if isinstance(model, Weights):
            return model
        # A state_dict also has what is frozen, and a tied parameter's other names.
        others = self._setup.module.state_dict().keys() - self.weights.keys()
        return self.weights | {name: each for name, each in model.items() if name not in others}

    def _count_steps(self, epochs: int | None, steps: int | None) -> int:
        options = self._setup.options
        if (epochs is not None and epochs < 1) or (steps is not None and steps < 1):
            raise InputError("A client must train for at least one epoch or step.")
        usual = options.count_steps(self.examples)
        allowed = self._task.steps or usual
        if steps is None and epochs is None:
            self._used |= Used.LENGTH
            return allowed
        asked = steps or (epochs or 0) * options.steps_per_epoch(self.examples)
        # A straggler does the same share of whatever it is to do.
        return max(asked * allowed // usual, 1)

    def _batches(self, steps: int | None) -> Iterator[tuple[Inputs, Tensor]]:
        self._used |= Used.ROWS | Used.BATCHES
        task = replace(self._task, steps=steps)
        for inputs, targets in load_batches(self._setup, task, shuffled_batches(self._setup, task)):
            self._meter.add_batch(len(targets))
            self._awaits_loss = True
            yield inputs, targets
        self._awaits_loss = False

    def _trained_names(self, only: Collection[str]) -> set[str]:
        """The trainable parameters that these patterns match."""
        trainable = {slot.name for slot in self._setup.layout.weights}
        names = set()
        for pattern in [only] if isinstance(only, str) else only:
            if pattern in trainable:
                names.add(pattern)
            else:
                known = [*self._setup.module.state_dict(), *dict(self._setup.module.named_parameters())]
                names.update(matching(pattern, known, "task.fit's only"))
        # A tied parameter may be named by any of its names.
        by_name = dict(self._setup.module.named_parameters(remove_duplicate=False))
        chosen = {id(by_name[name]) for name in names if name in by_name}
        trained = {name for name in trainable if id(by_name[name]) in chosen}
        if not trained:
            raise InputError(
                f"task.fit's only names no trainable parameter: {first_few(sorted(names)) or 'it is empty'}."
            )
        return trained

    def _training_task(self, start: Weights, personal: bool, steps: int | None) -> ClientTask:
        self._close_optimizer()
        weights, buffers, _ = as_flat(start)
        task = replace(
            self._task, weights=weights, buffers=buffers, state=self._kept, steps=steps, returns_weights=True
        )
        if personal:
            return replace(task, correction=None, proximal_mu=0.0, state={})
        if task.proximal_mu and (drift := weights - self._task.weights).any():
            # FedProx pulls back to the weights that were sent, wherever this training starts.
            pull = task.proximal_mu * drift
            task = replace(task, correction=pull if task.correction is None else task.correction + pull)
        return task

    def _fit_in_a_loop(
        self, task: ClientTask, loss: BatchLoss | None, only: Collection[str] | None, personal: bool
    ) -> Weights:
        model = self.model(as_weights(self._setup.layout, task.weights, task.buffers, self._setup.device))
        if only is not None:
            trained = self._trained_names(only)
            for slot in self._setup.layout.weights:
                model.get_parameter(slot.name).requires_grad_(slot.name in trained)
        optimizer = self._optimizer_for(model, task, personal)
        earlier = list(self._losses)
        for inputs, targets in self._batches(task.steps):
            optimizer.zero_grad()
            value = loss(model, inputs, targets) if loss else self.loss(call_model(model, inputs), targets)
            self._record(value, len(targets))
            value.backward()
            optimizer.step()
        if personal:
            self._losses = earlier
        return self.weights_of(model)

    def _optimizer_for(self, model: nn.Module, task: ClientTask, personal: bool) -> LocalOptimizer:
        optimizer = LocalOptimizer(self._setup, task, self._setup.layout.parameters(model))
        self._used |= Used.RATE | Used.OPTIMIZER
        if not personal:
            self._optimizer = optimizer
            self._losses = []
        return optimizer

    def _close_optimizer(self) -> None:
        """Take over what the uploaded model's latest optimizer has done so far."""
        if self._optimizer and self._optimizer.steps:
            self._steps = self._optimizer.steps
            self._rate = self._optimizer.mean_rate
            self._kept |= ClientTask.optimizer_entries(self._optimizer.kept_state())

    def _record(self, loss: Tensor, rows: int) -> None:
        if self._awaits_loss:
            self._losses.append((loss.detach(), rows))
        self._awaits_loss = False
