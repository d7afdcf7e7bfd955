"""Building a model without allocating its embedding tables, which may not fit on one machine.

While the model's own code runs, a table is a placeholder of one number, and what the code does to it is recorded.
That record, the table's initializer, then fills any range of rows, so the bits do not depend on how the table is cut.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedloom.core.errors import InputError
from fedloom.core.numeric import Array
from fedloom.core.randomness import stream
from fedloom.data.shards import Shards
from fedloom.model_stores.settings import RunOptions
from fedloom.model_stores.tables import EmbeddingTable, declared_tables, find_tables
from fedloom.training.initial import CPU, initial_module
from fedloom.training.isolation import isolated, seed_globals

_NUMBERS_PER_BLOCK = 2**18
_OVERWRITING = {"normal_", "uniform_", "zero_", "fill_"}
_ADJUSTING = {"mul_", "div_", "add_", "sub_", "clamp_"}


class InitStep(NamedTuple):
    """A tensor's in-place method, called on the whole table or on one row."""

    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    row: int | None


@dataclass(frozen=True)
class TableInitializer:
    """The steps by which the model's code initializes one table, to be repeated on any range of its rows."""

    table: EmbeddingTable
    seed: int
    steps: tuple[InitStep, ...]

    def fill(self, rows: Array, start: int) -> None:
        """Overwrite `rows` with the table's own, from row `start` on. Each fixed block has its own random stream."""
        height = max(_NUMBERS_PER_BLOCK // self.table.width, 1)
        stop = start + len(rows)
        with isolated(CPU):
            for top in range(start - start % height, stop, height):
                block = torch.zeros(min(height, self.table.rows - top), self.table.width)
                seed_globals(stream(self.seed, f"initial rows of {self.table.module}", repeat=top // height), CPU)
                for method, arguments, keywords, row in self.steps:
                    if row is None or top <= row < top + height:
                        getattr(block if row is None else block[row - top], method)(*arguments, **keywords)
                first = max(start, top)
                last = min(stop, top + height)
                rows[first - start : last - start] = block[first - top : last - top].numpy()


def build_without_tables(options: RunOptions, shards: Shards) -> tuple[nn.Module, list[TableInitializer]]:
    """The initial model with placeholders for its tables, and their initializers.

    If there are tables, a `model.init` file is left to the caller.
    """
    model = options.model
    declared = declared_tables(options)
    if not declared:
        return initial_module(model, shards.spec, options.seed), []
    is_default = model.init == "default"
    model = model if is_default else model.model_copy(update={"init": "zeros"})
    # An embedding has no name while it is being built. So all are held back, and then, if need be, only the tables.
    with _Recorder(None).listening() as recorder:
        module = initial_module(model, shards.spec, options.seed)
    tables = find_tables(declared, module, shards)
    wanted = {recorder.places.get(module.get_submodule(table.module), -1) for table in tables}
    if set(recorder.places.values()) - wanted:
        with _Recorder(wanted).listening() as recorder:
            module = initial_module(model, shards.spec, options.seed)
    return module, [
        TableInitializer(table, options.seed, recorder.steps(module, table) if is_default else ()) for table in tables
    ]


@dataclass
class _History:
    """What the model's code has done to one placeholder."""

    placeholder: Tensor
    steps: list[InitStep] | None = field(default_factory=list)
    """None after something that cannot be repeated on a range of rows."""
    selected: tuple[Tensor, int] | None = None
    """The latest view of one row, and its number, which a view of a placeholder does not tell."""

    def view(self, method: str, source: Tensor, arguments: tuple[Any, ...], view: Tensor) -> None:
        if method == "select" and source.shape == self.placeholder.shape and arguments[0] == 0:
            self.selected = view, arguments[1] % len(source)

    def add(self, method: str, target: Tensor, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        is_whole = target.shape == self.placeholder.shape
        row = self.selected[1] if self.selected and self.selected[0] is target else None
        if is_whole and method in _OVERWRITING:
            self.steps = [InitStep(method, arguments, keywords, None)]
        elif self.steps is not None and method in _OVERWRITING | _ADJUSTING and (is_whole or row is not None):
            self.steps.append(InitStep(method, arguments, keywords, row))
        else:
            self.steps = None


class _Recorder(TorchDispatchMode):
    """Intercepts torch's operations while a model is built, and records those on the placeholders."""

    def __init__(self, held_back: Collection[int] | None) -> None:
        """Embeddings are counted in the order in which they are built. None holds back all."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.places: dict[nn.Module, int] = {}
        self._held_back = held_back
        self._count = itertools.count()
        self._histories: dict[int, _History] = {}
        self._just_allocated: int | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Shielding this mode from torch.compile would import the compiler, which takes seconds."""
        return False

    @contextlib.contextmanager
    def listening(self) -> Iterator["_Recorder"]:
        hook: Any = self._hold_back  # torch's annotation forgets that a hook may return a replacement.
        with isolated(CPU), register_module_parameter_registration_hook(hook), self:
            yield self

    def _hold_back(self, module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        """Put a placeholder in place of an embedding's weight that was only just allocated."""
        if not isinstance(module, nn.Embedding) or name != "weight" or parameter.data_ptr() != self._just_allocated:
            return None
        place = next(self._count)
        if self._held_back is not None and place not in self._held_back:
            return None
        placeholder = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
        self.places[module] = place
        self._histories[placeholder.data_ptr()] = _History(placeholder)
        return nn.Parameter(placeholder, parameter.requires_grad)

    def _allocate(self, shape: list[int], keywords: dict[str, Any]) -> Tensor:
        """Call `torch.empty`, or make a stand-in of that shape for a table that is too large even to ask for."""
        try:
            tensor = torch.empty(shape, **keywords)
        except RuntimeError:
            tensor = torch.empty((), **keywords).expand(shape)
        self._just_allocated = tensor.data_ptr()
        return tensor

    def steps(self, module: nn.Module, table: EmbeddingTable) -> tuple[InitStep, ...]:
        history = self._histories.get(module.get_parameter(table.parameter).data_ptr())
        if history is None or history.steps is None:
            raise InputError(
                f"server.tables: the initial weights of {table.module} cannot be made a range of rows at a time. "
                "Draw them with normal_, uniform_, constant_, xavier or kaiming, or give them as model.init."
            )
        return tuple(history.steps)

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.ops.aten.empty.memory_format:
            return self._allocate(args[0], kwargs)
        if not function.is_view:
            self._just_allocated = None
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        touched = [history for history in map(self._history_of, tensors) if history]
        if not touched:
            return function(*args, **kwargs)
        method = function.overloadpacket.__name__
        target = args[0]
        if function.is_view:
            view = function(*args, **kwargs)
            touched[0].view(method, target, args[1:], view)
            return view
        is_written = method.endswith("_") and self._history_of(target)
        if is_written and len(tensors) == 1:
            touched[0].add(
                method, target, args[1:], {name: each for name, each in kwargs.items() if name != "generator"}
            )
        else:
            for history in touched:
                history.steps = None
        return target if is_written else function(*args, **kwargs)

    def _history_of(self, value: Any) -> _History | None:
        return self._histories.get(value.data_ptr()) if isinstance(value, Tensor) and not value.is_sparse else None
