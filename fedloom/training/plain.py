"""PyTorch's usual loop, one client after another. It takes any module, and the others are tested against it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedloom.core.messages import ClientTask, Trained
from fedloom.core.numeric import Array
from fedloom.core.user_errors import error_context
from fedloom.training.batches import count_steps
from fedloom.training.local_optimizer import LocalOptimizer
from fedloom.training.scratch import allowing_one_row
from fedloom.training.setup import Inputs, TrainingSetup, call_model

_WEIGHTS_PER_COHORT = 2**20
_BYTES_AT_ONCE = 2**17


class PlainTrainer:
    """The trainer that takes one client at a time, with autograd."""

    name = "plain"

    def __init__(self, setup: TrainingSetup) -> None:
        self.setup = setup
        self.parameters = setup.layout.parameters(setup.module)
        # A cohort here only saves trips to a worker, which matter less the more work a row is.
        positions = setup.spec.input_shape[-1] if setup.spec.vocabulary else 1
        self.cohort_size = min(max(_WEIGHTS_PER_COHORT // (setup.layout.size * positions), 1), 16)

    def train(self, tasks: Sequence[ClientTask]) -> list[Trained]:
        results = []
        for task in tasks:
            with error_context(f"the training of client {task.client} in round {task.sent_round}"):
                results.append(self._train_one(task))
        return results

    def _train_one(self, task: ClientTask) -> Trained:
        setup = self.setup
        setup.layout.write(setup.module, task.weights, task.buffers)
        setup.train_mode()
        setup.seed(task.random("torch"))
        optimizer = LocalOptimizer(setup, task, self.parameters)
        batches = self.batches(task)
        losses = []
        for inputs, targets in load_batches(setup, task, batches):
            optimizer.zero_grad()
            losses.append(self.backward(task, inputs, targets))
            optimizer.step()
        optimizer.zero_grad()  # The gradients are as large as the weights, which are copied next.
        rows = np.array([len(each) for each in batches], np.float32)
        batch_losses = torch.stack(losses).float().cpu().numpy().ravel()
        loss = float((batch_losses * rows).sum(dtype=float) / max(rows.sum(), 1))
        return Trained(*setup.layout.read(setup.module), loss, optimizer.kept_state())

    def batches(self, task: ClientTask) -> list[Array]:
        return shuffled_batches(self.setup, task)

    def backward(self, task: ClientTask, inputs: Inputs, targets: Tensor) -> Tensor:
        """Leave the batch's gradient in the parameters, and return its loss."""
        with allowing_one_row(self.setup.module, len(targets)):
            loss = self.setup.loss(call_model(self.setup.module, inputs), targets)
        loss.backward()
        return loss.detach()


def shuffled_batches(setup: TrainingSetup, task: ClientTask) -> list[Array]:
    """The row numbers of each of a task's steps. Every pass over the rows has an order of its own."""
    options = setup.options
    examples = len(task.y)
    size = options.batch(examples)
    steps = count_steps(setup, task)
    epochs = -(-steps // options.steps_per_epoch(examples))
    orders = task.orders(epochs)
    return [order[start : start + size] for order in orders for start in range(0, examples, size)][:steps]


def load_batches(setup: TrainingSetup, task: ClientTask, batches: Sequence[Array]) -> Iterator[tuple[Inputs, Tensor]]:
    """The inputs, augmented, and the targets of each batch. Small batches are decoded several at a time."""
    random = task.random("augmentation") if setup.options.augment else None
    at_once = 1
    if task.x.dtype.kind in "biuf":
        batch_bytes = max(task.x[batches[0]].nbytes, 1)
        at_once = max(_BYTES_AT_ONCE // batch_bytes, 1)
    for start in range(0, len(batches), at_once):
        some = batches[start : start + at_once]
        rows = np.concatenate(some)
        sizes = [len(each) for each in some]
        x = setup.inputs(task.x[rows])
        y = setup.targets(task.y[rows])
        # These parts are independent tensors to autograd, so a model may change one in place.
        parts = (each.unsafe_split_with_sizes(sizes) if isinstance(each, Tensor) else [each] for each in (x, y))
        for inputs, targets in zip(*parts, strict=True):
            if random and len(targets):
                inputs = setup.augmented(inputs, setup.augmentation_draws(random, len(targets)))
            yield inputs, targets
