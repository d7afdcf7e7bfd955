"""Finding a model's head, the layer that computes its output, by following the values of one forward pass."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from fedloom.training.layout import layer_of
from fedloom.training.objectives import main_output

# These may have parameters with several axes, and yet are lookups or treat each number by itself.
_NOT_DENSE = {"embedding", "embedding_bag", "getitem", "layer_norm", "rms_norm", "add", "sub", "mul", "div", "truediv"}
# These take only the dtype, the device or the shape of their other tensors.
_LIKENESSES = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


@dataclass(frozen=True, eq=False)
class Use:
    """A call in which some of the model's parameters meet values that come from the batch."""

    parameters: frozenset[str]
    after: frozenset["Use"]
    """The nearest uses whose results reach this one."""
    is_dense: bool
    """Whether it has a matrix or a kernel, unlike a normalization, a scale, a bias or a lookup."""


def head_parameters(module: nn.Module, forward: Callable[[], Any]) -> set[str]:
    """The parameters of the last dense layer on the way to the output that is scored, and of what follows it.

    If several branches are joined into the output, the last layer of each counts.
    """
    with _Flow(module) as flow:
        output = main_output(forward())
    reaching = flow.uses_of.get(output) if isinstance(output, Tensor) else None
    nearest = reaching or frozenset(flow.uses[-1:])
    passed = _before(nearest, stop_at_dense=True)
    dense = {use for use in passed if use.is_dense}
    if not dense:
        return {name for use in nearest for name in use.parameters}
    # A skip connection also brings an earlier layer's result to the output.
    last = dense - _before(earlier for use in dense for earlier in use.after)
    following = {use for use in passed if not use.is_dense and last & _before([use])}
    # The first factor of an adapter reads what the layer that it adapts does.
    sources = {use.after for use in last if use.after}
    factors = {earlier for use in last for earlier in use.after if earlier.is_dense and earlier.after in sources}
    return {name for use in last | following | factors for name in use.parameters}


def with_their_layers(module: nn.Module, parameters: Iterable[str]) -> frozenset[str]:
    """These parameters, and the other tensors of the innermost layers that they belong to, such as statistics."""
    names = set(parameters)
    layers = {layer_of(name) for name in names}
    blocks = {layer_of(name) for name, _ in module.named_parameters()}
    innermost = {layer for layer in layers if not any(other != layer and _is_in(other, layer) for other in blocks)}
    every = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    return frozenset(names | {name for name in every if layer_of(name) in innermost})


def _is_in(name: str, layer: str) -> bool:
    return not layer or name.startswith(f"{layer}.")


def _before(uses: Iterable[Use], stop_at_dense: bool = False) -> set[Use]:
    """These uses, and all whose results reach them."""
    found: set[Use] = set()
    waiting = list(uses)
    while waiting:
        use = waiting.pop()
        if use not in found:
            found.add(use)
            if not (stop_at_dense and use.is_dense):
                waiting += use.after
    return found


def tensors_read(function: Callable[..., Any], args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors whose values a call of torch reads."""
    given = args[:1] if _name(function) in _LIKENESSES else (args, kwargs)
    return [each for each in tree_leaves(given) if isinstance(each, Tensor)]


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "").strip("_")


class _Flow(TorchFunctionMode):
    """A mode that follows a forward pass.

    For a tensor that depends on the batch it notes the nearest uses. For any other, the parameters that it is made of.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.uses: list[Use] = []
        self.uses_of = WeakIdKeyDictionary()
        self._made_of = WeakIdKeyDictionary()
        self._matrices = {name for name, each in module.named_parameters() if each.ndim > 1}
        for name, each in module.named_parameters():
            self._made_of[each] = frozenset([name])
        for buffer in module.buffers():
            self._made_of[buffer] = frozenset()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        read = tensors_read(function, args, kwargs)
        written = args[:1] if function is Tensor.__setitem__ else tree_leaves(result)
        parameters = frozenset(name for each in read for name in self._made_of.get(each, ()))
        from_batch = [each for each in read if each not in self._made_of]
        uses = frozenset(use for each in from_batch for use in self.uses_of.get(each, ()))
        if parameters and from_batch:
            is_dense = bool(parameters & self._matrices) and _name(function) not in _NOT_DENSE
            self.uses.append(Use(parameters, uses, is_dense))
            uses = frozenset(self.uses[-1:])
        for each in written:
            if not isinstance(each, Tensor) or isinstance(each, nn.Parameter):
                continue
            if read and not from_batch:
                self._made_of[each] = parameters
            else:  # A tensor that is made from no other may be the batch itself, as after a detour through NumPy.
                self.uses_of[each] = uses
                self._made_of.pop(each, None)
        return result
