"""Trying a model on a few rows before any training, so that what cannot work is refused with its reason."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from fedloom.core.errors import InputError, first_few
from fedloom.core.numeric import Array
from fedloom.core.randomness import stream
from fedloom.data.shards import Split
from fedloom.models.images import ImageLayout
from fedloom.training.isolation import isolated, seed_globals
from fedloom.training.layout import survives_float64
from fedloom.training.objectives import main_output
from fedloom.training.scratch import SHAPE_ERRORS
from fedloom.training.setup import TrainingSetup


def check_new_model(setup: TrainingSetup, train: Split, trains_rows_alone: bool = False) -> None:
    """Raise InputError unless the model fits the data, and trains here as it does in plain PyTorch."""
    _check_modes(setup)
    check_model(setup, train)
    if setup.own_loss is not None or not type(setup.module).__module__.startswith("fedloom."):
        _check_one_row(setup, train, trains_rows_alone)
        _check_own_state(setup, train.x[:3], setup.targets(train.y[:3]))
    if setup.own_loss is not None:
        _check_loss_has_no_parameters(setup, train.x[:3], setup.targets(train.y[:3]))


def check_model(setup: TrainingSetup, train: Split) -> None:
    """Raise InputError unless the model fits the data, and all that training changes in it can travel."""
    images = ImageLayout(setup.spec.input_shape).shape
    has_images = len(images) == 3 and not setup.spec.vocabulary
    needs_images = any(each.type != "python" for each in setup.options.augment)
    if needs_images and not has_images:
        raise InputError(f"train.augment takes images, but this data's inputs have shape {setup.spec.input_shape}.")
    if setup.options.augment and setup.pads:
        raise InputError("train.augment takes a batch that is one tensor, and this text comes with a mask. Remove it.")
    # Targets of as many rows as there are outputs would broadcast against those, and hide a fault.
    rows = 3 if setup.spec.outputs == 2 else 2
    _check_fit(setup, train.x[:rows], setup.targets(train.y[:rows]))
    if not setup.layout.buffers and all(each.requires_grad for each in setup.module.parameters()):
        return
    for name, problem in changes_in_training(setup, train.x[:4]).items():
        if problem:
            raise InputError(f"The model's forward pass changes {name}, {problem}.")


def changes_in_training(setup: TrainingSetup, x: Array) -> dict[str, str | None]:
    """The tensors that a forward pass in training mode changes, each with the reason if that change cannot travel."""
    module = setup.module
    layout = setup.layout
    start = layout.read(module)
    before = {slot.name: module.get_buffer(slot.name).detach().clone() for slot in layout.buffers}
    sums = _parameter_sums(module)
    # An error is left to the training itself, which reports it with the client and the round.
    with isolated(setup.device), layout.fixed, torch.no_grad(), contextlib.suppress(Exception, SystemExit):
        seed_globals(stream(0, "model check"), setup.device)
        setup.train_mode()
        setup.forward(x)

    _check_shapes(setup)
    changes: dict[str, str | None] = {}
    for name, old in before.items():
        new = module.get_buffer(name)
        if not ((new == old) | (new.isnan() & old.isnan())).all():
            fits = survives_float64(new[new != old])
            changes[name] = None if fits else "to values that float64, in which buffers travel, does not hold"
    renormalized = {f"{name}.weight" for name, part in module.named_modules() if getattr(part, "max_norm", None)}
    for name, total in _parameter_sums(module).items():
        if total != sums[name]:
            is_lost = not module.get_parameter(name).requires_grad and name not in renormalized
            changes[name] = "which is frozen and so never travels. Make it a buffer" if is_lost else None
    layout.write(module, *start)
    return changes


def _parameter_sums(module: nn.Module) -> dict[str, str]:
    """A cheap checksum of each parameter. Frozen ones may be too large to copy."""
    return {name: repr(each.detach().sum().item()) for name, each in module.named_parameters()}


def _check_fit(setup: TrainingSetup, x: Array, y: Tensor) -> None:
    with _trial(setup):
        setup.module.eval()
        try:
            outputs = setup.forward(x)
            main = main_output(outputs)
            loss = setup.loss(outputs, y) if isinstance(main, Tensor) else None
        except (*SHAPE_ERRORS, TypeError, AttributeError) as error:
            raise InputError(
                f"The model and the loss do not fit a batch of inputs {x.shape} and targets {tuple(y.shape)}: {error}"
            ) from error
    if not isinstance(main, Tensor):
        raise InputError(
            "The model must return a tensor, or a tuple or dict whose first entry or `logits` is one, "
            f"not a {type(outputs).__name__}."
        )
    if not isinstance(loss, Tensor) or loss.ndim:
        raise InputError("train.loss must return the batch's mean, as a tensor of one number.")
    if not setup.objective.fits(main, setup.target_view.plain(y), setup.own_loss is not None):
        raise InputError(
            f"The model returns shape {tuple(main.shape)} for targets {tuple(y.shape)}, but the data needs "
            f"{setup.spec.outputs} outputs for each. Size its last layer by spec.outputs."
        )


def _check_shapes(setup: TrainingSetup) -> None:
    for slot in setup.layout.buffers:
        if getattr(setup.module.get_buffer(slot.name), "shape", None) != slot.shape:
            raise InputError(
                f"The model's forward pass changes the shape of its buffer {slot.name}. Give it a fixed one."
            )


def _check_modes(setup: TrainingSetup) -> None:
    """Refuse a model of which only some layers are in evaluation mode, if `train()` would undo that.

    A loop in PyTorch keeps them so or not, by whether it calls `train()`. Nothing tells which was meant.
    """
    module = setup.module
    # transformers loads every model in evaluation mode, which says nothing about one that is to be trained.
    loaded = [part for part in module.modules() if hasattr(part, "from_pretrained") and not part.training]
    as_loaded = {layer for part in loaded if _trains(part) for layer in part.modules()}
    left_in_eval = {
        name: part
        for name, part in module.named_modules()
        if module.training and not part.training and _has_modes(part) and part not in as_loaded
    }
    setup.train_mode()
    undone = [name for name, part in left_in_eval.items() if part.training]
    if undone:
        raise InputError(
            f"The factory left {first_few(undone)} in evaluation mode, and training calls the model's train(), which "
            "undoes that. To keep a layer so, override train() or, if it has statistics, name it in model.frozen. "
            "To train it as usual, return model.train()."
        )


def _trains(module: nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters())


def _has_modes(layer: nn.Module) -> bool:
    if isinstance(layer, _NormBase):
        return layer.track_running_stats
    if isinstance(layer, _DropoutNd):
        return layer.p > 0
    return isinstance(layer, nn.RNNBase | nn.MultiheadAttention) and layer.dropout > 0


def _check_one_row(setup: TrainingSetup, train: Split, trains_rows_alone: bool) -> None:
    """Refuse a model or a loss that fails on a batch of one row, if training has such a batch."""
    batches = {size: setup.options.batch(size) for size in np.unique(train.sizes).tolist() if size}
    if not trains_rows_alone and not any(batch == 1 or size % batch == 1 for size, batch in batches.items()):
        return
    with _trial(setup), contextlib.suppress(SystemExit):
        setup.train_mode()
        try:
            setup.loss(setup.forward(train.x[:1]), setup.targets(train.y[:1]))
        except SHAPE_ERRORS as error:
            raise InputError(
                f"Some batches of this run have one row, and the model or the loss fails on that: {error}. "
                "If it calls squeeze(), name the axis, as in squeeze(-1)."
            ) from error


def _check_own_state(setup: TrainingSetup, x: Array, y: Tensor) -> None:
    """Refuse state in Python that a task would hand on to the next, or that would be the same for all of them."""
    fixed = setup.layout.fixed
    with _trial(setup):
        # An error is left to the training itself, which reports it with the client and the round.
        with contextlib.suppress(Exception, SystemExit):
            setup.train_mode()
            setup.loss(setup.forward(x), y)
        if not fixed.first_change():
            return
        name = fixed.first_late_generator()
        if name:
            raise InputError(
                f"The model or the loss makes a random generator as it runs, {name}, so each task would draw the same "
                "numbers. Make it in __init__, and each task seeds it anew."
            )
        name = fixed.first_lasting_change()
        if name:
            raise InputError(
                f"The model or the loss advances an iterator that cannot start again for each task, {name}. "
                "Keep a count in an attribute or a buffer instead."
            )


def _check_loss_has_no_parameters(setup: TrainingSetup, x: Array, y: Tensor) -> None:
    """Refuse a loss whose gradient reaches a parameter outside the model, since nothing would ever train that."""
    reached: list[Tensor] = []
    # An error is left to the training itself, which reports it with the client and the round.
    with _trial(setup), contextlib.suppress(Exception, SystemExit):
        setup.train_mode()
        outputs = setup.forward(x)
        with torch.enable_grad():
            reached = _leaves_of(setup.loss(outputs, y))
    of_the_model = {id(each) for each in setup.module.parameters()}
    for leaf in reached:
        if isinstance(leaf, nn.Parameter) and id(leaf) not in of_the_model:
            raise InputError(
                f"train.loss has a trainable parameter of its own, of shape {tuple(leaf.shape)}, but only the model's "
                "are trained. Put it in the model and return it among the outputs, or give it requires_grad=False."
            )


def _leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors that would get a gradient from this loss."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:  # The list grows as it is read.
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if hasattr(node, "variable")]


@contextlib.contextmanager
def _trial(setup: TrainingSetup) -> Iterator[None]:
    """Try the module without gradients, and leave it as it was."""
    start = setup.layout.read(setup.module)
    with isolated(setup.device), setup.layout.fixed, torch.no_grad():
        seed_globals(stream(0, "model check"), setup.device)
        yield
        _check_shapes(setup)
        setup.layout.write(setup.module, *start)
