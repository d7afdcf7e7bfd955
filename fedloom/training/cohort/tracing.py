"""Finding a module's graph, by running it once and recording each call that it makes to torch.

Only calls whose form for a cohort is known are taken. That excludes every way of reading a tensor's values, so the
same calls would be made for any other rows and weights. They may still depend on how many rows there are. The pass
must also leave Python's state as it found it, or the next one might differ.
"""

import inspect
import linecache
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

from fedloom.training.cohort import kernels
from fedloom.training.cohort.graph import INPUT, Graph, Node, Value
from fedloom.training.cohort.operations import MIXES_ROWS, Operation, Unsupported, operation_for
from fedloom.training.isolation import watching_draws
from fedloom.training.python_state.fixed import KeptState, keeps_state
from fedloom.training.setup import TrainingSetup

_SHAPE_READERS = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "is_contiguous", "layout", "is_nested"),
    *("dtype", "is_floating_point", "is_complex", "device", "is_cpu", "is_cuda", "is_sparse"),
}
_NOT_THE_MODELS = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))


def trace(setup: TrainingSetup, rows: int) -> Graph:
    """The module's graph for a batch of this many rows. Call it under `isolated`."""
    module = setup.train_mode()
    x = setup.tensor(np.zeros((rows, *setup.spec.input_shape), np.uint8))
    tracer = _Tracer(setup, x)
    buffers = {name: each.clone() for name, each in tracer.buffers.items() if name in tracer.travelling}
    try:
        with torch.enable_grad(), watching_draws() as drawn, tracer:
            outputs, structure = tree_flatten(module(x))
    except KeptState as error:
        raise Unsupported(keeps_state(str(error))) from error
    except (Exception, SystemExit) as error:
        raise Unsupported(tracer.refusal or f"the model fails on {rows} made-up rows: {error}") from error
    finally:
        for name, each in buffers.items():
            tracer.buffers[name].detach().copy_(each)
    if tracer.refusal:  # The model may have caught the exception.
        raise Unsupported(tracer.refusal)
    if drawn:
        raise Unsupported(f"the model draws from {drawn[0]}")
    replaced = (name for name, each in tracer.buffers.items() if module.get_buffer(name) is not each)
    changed = setup.layout.fixed.first_change() or next(replaced, None)
    if changed:
        raise Unsupported(keeps_state(changed))
    setup.layout.fixed.spoil_left_tensors()
    values = [tracer.values.get(id(each)) for each in outputs]
    numbers = tuple(value for value in values if isinstance(value, int))
    if len(numbers) < len(values):
        raise Unsupported("the model returns something that it did not compute from its input")
    return Graph(tuple(tracer.nodes), numbers, structure, tracer.constants).pooling_first()


class _Tracer(TorchFunctionMode):
    """A mode that records each call of torch as a node, or refuses it."""

    def __init__(self, setup: TrainingSetup, x: Tensor) -> None:
        super().__init__()
        self.module = setup.module
        self.rows = len(x)
        self.buffers = dict(setup.module.named_buffers())
        named = dict(setup.module.named_parameters()) | self.buffers
        self.travelling = {slot.name for slot in (*setup.layout.weights, *setup.layout.buffers)}
        self.constants = {name: each.detach() for name, each in named.items() if name not in self.travelling}
        self.values: dict[int, Value] = {id(each): name for name, each in named.items()} | {id(x): INPUT}
        """What each tensor is, by its `id`."""
        self.activations = [x]
        """The results so far. Holding them keeps their ids from being used again."""
        self.nodes: list[Node] = []
        self.refusal = ""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", str(function))
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__  # type: ignore[attr-defined]
        if name in _SHAPE_READERS:
            return function(*args, **kwargs)
        if not torch.is_grad_enabled():
            self._refuse("computes without gradients, or with a backward pass of its own")
        result = function(*args, **kwargs)
        try:
            self._record(operation_for(function, args, kwargs, result, self._is_activation), result)
        except Unsupported as error:
            self._refuse(f"uses {name.strip('_')}, {error}")
        return result

    def _is_activation(self, tensor: Tensor) -> bool:
        if id(tensor) not in self.values:
            raise Unsupported("on a tensor that is no parameter, buffer or result of an earlier line")
        return isinstance(self.values[id(tensor)], int)

    def _record(self, operation: Operation, result: Tensor) -> None:
        for tensor in operation.tensors.values():
            self._is_activation(tensor)
        inputs = {name: self.values[id(each)] for name, each in operation.tensors.items()}
        if any(inputs[name] not in self.travelling for name in operation.updates):
            raise Unsupported("and changes a buffer that does not travel")
        needs = tuple(name for name, each in operation.tensors.items() if each.requires_grad)
        number = len(self.nodes) + 1
        node = Node(operation.kernel, inputs, operation.options, number, needs, tuple(result.shape[1:]), self._line())
        self.nodes.append(node)
        if operation.kernel is kernels.count:
            return
        if result.shape[:1] != (self.rows,):
            raise Unsupported(MIXES_ROWS)
        if operation.is_in_place:
            # The kernel changes nothing in place, so other views of this memory would be out of date.
            memory = result.untyped_storage().data_ptr()
            for each in self.activations:
                if each.untyped_storage().data_ptr() == memory:
                    self.values.pop(id(each), None)
        self.activations.append(result)
        self.values[id(result)] = number

    def _refuse(self, deed: str) -> NoReturn:
        self.refusal = self.refusal or f"{self._line()} {deed}"
        raise Unsupported(self.refusal)

    def _line(self) -> str:
        """The innermost line of the model's own code that is running, or else the innermost layer."""
        frame = inspect.currentframe()
        layer = None
        while frame and frame.f_code is not trace.__code__:
            file = frame.f_code.co_filename
            line = frame.f_lineno
            if not file.startswith(_NOT_THE_MODELS):
                text = linecache.getline(file, line).strip()
                return f"line {line} of {Path(file).name}" + (f" (`{text}`)" if text else "")
            if layer is None and isinstance(frame.f_locals.get("self"), nn.Module):
                layer = frame.f_locals["self"]
            frame = frame.f_back
        return f"the model's {type(layer).__name__}"
