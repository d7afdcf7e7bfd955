"""A model's values by name, as a client method sees them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn

from fedloom.core.errors import InputError, suggestion
from fedloom.core.messages import FlatModel
from fedloom.core.numeric import Array
from fedloom.training.isolation import widest_float
from fedloom.training.layout import WeightLayout


@runtime_checkable
class HasWeights(Protocol):
    """Anything with flat `weights` and `buffers`, such as an upload."""

    @property
    def weights(self) -> Array: ...
    @property
    def buffers(self) -> Array: ...


class Weights(Mapping[str, Tensor]):
    """A model's trainable parameters and buffers, by their names in its `state_dict`. Buffers are float64 here.

    Arithmetic is on the parameters, as one long vector; the result keeps the left operand's buffers.
    `weights | tensors` is a copy in which some tensors are replaced.

    Attributes:
        vector: All the parameters, joined. The tensors by name are views of it.
    """

    _is_from_arithmetic = False
    """If so, the buffers are only those that one operand happened to have."""

    def __init__(self, layout: WeightLayout, vector: Tensor, buffers: Tensor) -> None:
        self._layout = layout
        self._buffers = buffers
        self.vector = vector

    @classmethod
    def of_parameters(cls, layout: WeightLayout, vector: Tensor) -> Self:
        """Weights that have values only for the parameters, as a gradient has. Their buffers are zero.

        Args:
            layout: Where each tensor lies in the vector.
            vector: The values of all the parameters, joined.
        """
        return cls(layout, vector, vector.new_zeros(len(layout.is_counter), dtype=widest_float(vector.device)))

    def with_vectors(self, weights: Tensor | Array, buffers: Tensor | Array | None = None) -> Self:
        """A copy of these weights with other values. Local tensors that the flat vectors lack stay as they are.

        Args:
            weights: The parameters as a flat vector: all of them, or only the shared ones.
            buffers: The buffers likewise. By default they stay as they are.
        """
        shared = self._layout.shared
        vector = _joined(weights, self.vector, shared.size, "weights")
        if buffers is None:
            return type(self)(self._layout, vector, self._buffers.clone())
        return type(self)(self._layout, vector, _joined(buffers, self._buffers, len(shared.is_counter), "buffers"))

    def __getitem__(self, name: str) -> Tensor:
        for slots, flat in (self._layout.weights, self.vector), (self._layout.buffers, self._buffers):
            for slot in slots:
                if slot.name == name:
                    return flat[slot.span].view(slot.shape)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (slot.name for slot in (*self._layout.weights, *self._layout.buffers))

    def __len__(self) -> int:
        return len(self._layout.weights) + len(self._layout.buffers)

    def __or__(self, tensors: Mapping[str, Tensor]) -> Self:
        """A copy in which these tensors replace those of their names."""
        return self.with_tensors({name: tensor.detach() for name, tensor in tensors.items()})

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        """The same as `|`, but a gradient flows through the parameters among the `tensors`."""
        changed = type(self)(self._layout, self.vector.clone(), self._buffers.clone())
        buffers = {slot.name for slot in self._layout.buffers}
        for name, tensor in tensors.items():
            if name not in self:
                raise InputError(f"The model has no trainable parameter or buffer '{name}'. {suggestion(name, self)}")
            target = changed[name]
            if tensor.shape != target.shape:
                raise InputError(f"The model's {name} has shape {tuple(target.shape)}, not {tuple(tensor.shape)}.")
            target.copy_(tensor.detach() if name in buffers else tensor)
        return changed

    def __add__(self, other: Self) -> Self:
        return self._with(self.vector + other.vector)

    def __sub__(self, other: Self) -> Self:
        return self._with(self.vector - other.vector)

    def __mul__(self, factor: float | Tensor) -> Self:
        return self._with(self.vector * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float | Tensor) -> Self:
        return self._with(self.vector / divisor)

    def __neg__(self) -> Self:
        return self._with(-self.vector)

    def dot(self, other: Self) -> float:
        """The inner product over all parameters.

        Args:
            other: Weights of the same model.
        """
        return float(self.vector @ other.vector)

    def norm(self) -> float:
        """The L2 norm over all parameters."""
        return float(self.vector.norm())

    def _with(self, vector: Tensor) -> Self:
        result = type(self)(self._layout, vector, self._buffers.clone())
        result._is_from_arithmetic = True
        return result


def _joined(given: Tensor | Array, whole: Tensor, shared: int, what: str) -> Tensor:
    """A copy of `given` in the dtype and on the device of `whole`, which supplies any local part that it lacks."""
    start = (given if isinstance(given, Tensor) else torch.tensor(given)).to(whole)
    if start.shape not in ((shared,), whole.shape):
        raise InputError(f"The model has {shared:,} shared {what}, but the flat vector has shape {tuple(start.shape)}.")
    return torch.cat([start, whole[len(start) :]])


def check_architecture(layout: WeightLayout, model: nn.Module) -> None:
    """Raise InputError unless the module has each of the layout's tensors, in its shape."""
    found = dict(model.named_parameters()) | dict(model.named_buffers())
    for slot in (*layout.weights, *layout.buffers):
        tensor = found.get(slot.name)
        if tensor is None or tensor.shape != slot.shape:
            has = "has none" if tensor is None else f"has one of shape {tuple(tensor.shape)}"
            raise InputError(
                f"This {type(model).__name__} is not of the run's architecture: the run's model has a "
                f"{slot.name} of shape {slot.shape}, and it {has}. Start from `model(weights)`."
            )


def as_weights(layout: WeightLayout, weights: Array, buffers: Array, device: torch.device) -> Weights:
    """A `Weights` that shares these vectors' memory. A read-only vector is copied, since others may hold it."""

    def tensor(array: Array, dtype: torch.dtype | None = None) -> Tensor:
        convert: Callable[..., Tensor] = torch.as_tensor if array.flags.writeable else torch.tensor
        return convert(array, dtype=dtype, device=device)

    return Weights(layout, tensor(weights), tensor(buffers, widest_float(device)))


def as_flat(weights: Weights) -> FlatModel:
    """The parameters and the buffers as two arrays. On a CPU they share the memory of `weights`."""
    return FlatModel(weights.vector.detach().cpu().numpy(), weights._buffers.cpu().double().numpy())
