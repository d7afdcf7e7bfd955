"""Measuring the work of a client's own code, from the calls that it makes to torch's modules.

Work is in rows: one is a row's pass through the whole model, forward and backward.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

PASSES_PER_ROW = 3
"""A backward pass costs twice the forward one, so a row's whole work is that of three forward passes."""


class WorkMeter:
    """One task's work. A call to a part of the model, or to another module, counts by its number of parameters."""

    def __init__(self, model_size: int) -> None:
        self._model_size = model_size
        self._depth = 0
        self._sizes: dict[nn.Module, int] = {}
        self._cost = 0
        """Parameters × forward passes of a row."""
        self._rows_handed_out = 0
        self._steps: Counter[object] = Counter()
        self._saw_training = False

    @property
    def rows(self) -> float:
        # Batches that reached no module were trained on by functions alone.
        unseen = 0 if self._saw_training else self._rows_handed_out
        return self._cost / (PASSES_PER_ROW * self._model_size) + unseen

    @property
    def has_trained(self) -> bool:
        return self._saw_training or self._rows_handed_out > 0

    @property
    def steps(self) -> int | None:
        """The most steps that one of torch's optimizers took."""
        return max(self._steps.values(), default=None)

    def add_training(self, rows: int) -> None:
        """Count rows that a trainer took."""
        self._cost += PASSES_PER_ROW * self._model_size * rows
        self._saw_training = True

    def add_batch(self, rows: int) -> None:
        self._rows_handed_out += rows

    def add_step(self, optimizer: object) -> None:
        self._steps[optimizer] += 1

    def enter(self) -> None:
        self._depth += 1

    def leave(self, module: nn.Module, inputs: tuple[Any, ...], outputs: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        if module not in self._sizes:
            self._sizes[module] = size_of(module)
        if not self._sizes[module]:
            return
        results = _tensors(outputs)
        rows = next((len(each) for each in (*_tensors(inputs), *results) if each.ndim), 1)
        has_gradient = any(each.requires_grad for each in results)
        self._cost += self._sizes[module] * rows * (PASSES_PER_ROW if has_gradient else 1)
        self._saw_training |= has_gradient


@contextlib.contextmanager
def metering(current: Callable[[], WorkMeter | None]) -> Iterator[None]:
    """Tell the current meter of every module's call and every optimizer's step. The modules stay untouched."""

    def before(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        meter = current()
        if meter:
            meter.enter()

    def after(module: nn.Module, inputs: tuple[Any, ...], outputs: Any) -> None:
        meter = current()
        if meter:
            meter.leave(module, inputs, outputs)

    def stepped(optimizer: object, *_: object) -> None:
        meter = current()
        if meter:
            meter.add_step(optimizer)

    with (
        nn.modules.module.register_module_forward_pre_hook(before),
        nn.modules.module.register_module_forward_hook(after, always_call=True),
        register_optimizer_step_post_hook(stepped),
    ):
        yield


def size_of(module: nn.Module) -> int:
    """The number of a module's parameters, frozen ones included."""
    return sum(each.numel() for each in module.parameters())


def _tensors(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [each for each in tree_leaves(value) if isinstance(each, Tensor)]
