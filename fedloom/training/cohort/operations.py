"""Which kernel stands for which of torch's functions, and for which arguments."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedloom.training.cohort import channels, kernels
from fedloom.training.cohort.kernels import Call, Kernel, Placeholder

Function = Callable[..., Any]


MIXES_ROWS = "which here does not keep the batch's rows apart"


class Unsupported(Exception):
    """The cohort trainer cannot be sure to train this model as the plain loop does. The message says why."""


def _functions(names: str) -> dict[Function, str]:
    """Each way to call these operations: from torch, from `torch.nn.functional`, as a method, and in place."""
    spellings = [(owner, name, name + end) for name in names.split() for owner in _OWNERS for end in ("", "_")]
    return {getattr(owner, spelling): name for owner, name, spelling in spellings if hasattr(owner, spelling)}


_OWNERS = torch, functional, Tensor
_LAYERS: dict[Function, Kernel] = {
    functional.linear: kernels.linear,
    functional.embedding: kernels.embedding,
    functional.layer_norm: kernels.layer_norm,
    functional.conv1d: channels.convolution,
    functional.conv2d: channels.convolution,
    functional.conv3d: channels.convolution,
    functional.batch_norm: channels.batch_norm,
    functional.group_norm: channels.group_norm,
}
_DROPOUTS = functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d
_RESHAPES = _functions("view reshape flatten unflatten squeeze unsqueeze contiguous clone to float long")
_ELEMENTWISE = _functions(
    f"{' '.join(kernels.DERIVATIVES)} relu6 selu celu softplus softsign mish hardtanh hardswish hardsigmoid logsigmoid "
    "add sub mul div true_divide neg pow __pow__ __rsub__ __rdiv__ square sqrt rsqrt exp log log1p abs sin cos clamp "
    "maximum minimum"
)
_ROWWISE = _functions(
    "softmax log_softmax logsumexp sum mean amax amin var std norm normalize cat concat stack permute transpose "
    "movedim __getitem__ pad interpolate glu max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d matmul bmm"
)


@dataclass(frozen=True)
class Operation:
    """A call that a model made, as the call of a kernel."""

    kernel: Kernel
    tensors: dict[str, Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    updates: Sequence[str] = ()
    """The tensors that are buffers which it changes."""
    is_in_place: bool = False
    """Whether the model's call overwrote its first argument."""


def operation_for(
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: Any,
    is_activation: Callable[[Tensor], bool],
) -> Operation:
    """The operation that stands for one call of torch.

    Raises Unsupported if there is none, with words that continue "The line uses this function, …".
    """
    is_known = any(function in each for each in (_LAYERS, _DROPOUTS, _RESHAPES, _ELEMENTWISE, _ROWWISE))
    if not is_known or not isinstance(result, Tensor) or kwargs.get("out") is not None:
        raise Unsupported("which has no form for a cohort")
    first: Any = args[0] if args else kwargs.get("input")
    if function is Tensor.add_:
        is_on_buffer = not (is_activation(first) or first.requires_grad)
        if is_on_buffer and not kwargs and not torch.is_tensor(args[1]):
            return Operation(kernels.count, {"input": args[0]}, {"amount": args[1]}, updates=["input"])
    if function in _LAYERS:
        operation = _layer(function, args, kwargs)
        if any(is_activation(each) != (name == "input") for name, each in operation.tensors.items()):
            raise Unsupported("with weights that it computes, or on no activation")
    else:
        operation = _without_weights(function, args, kwargs, result, is_activation)
    reshapes_ids = operation.kernel is kernels.reshape and result.dtype == torch.int64
    if result.dtype != torch.float32 and not reshapes_ids:
        raise Unsupported(f"with a result in {result.dtype}")
    return operation


def _layer(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Operation:
    kernel = _LAYERS.get(function, channels.max_pool2d)
    arguments = dict(zip(_parameters(kernel), args, strict=False)) | kwargs
    tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
    options = {name: each for name, each in arguments.items() if name not in tensors and each is not None}
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise Unsupported("with max_norm or scale_grad_by_freq")
    if kernel is channels.convolution and tensors["input"].ndim != tensors["weight"].ndim:
        raise Unsupported("on what is no batch")
    if options.get("padding") == "same":
        spans = (torch.tensor(tensors["weight"].shape[2:]) - 1) * torch.tensor(options.get("dilation", 1))
        if (spans % 2).any():
            raise Unsupported("with more padding on one side than on the other")
        options["padding"] = (spans // 2).tolist()
    for name in {"kernel_size", "stride", "padding", "dilation"} & options.keys():
        sizes = 0 if options[name] == "valid" else options[name]
        options[name] = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    updates = [name for name in tensors if name.startswith("running_") and options.get("training")]
    return Operation(kernel, tensors, options, updates)


@functools.cache
def _parameters(kernel: Kernel) -> list[str]:
    return list(inspect.signature(kernel).parameters)[1:]


def _without_weights(
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: Tensor,
    is_activation: Callable[[Tensor], bool],
) -> Operation:
    kwargs = dict(kwargs)
    name = function.__name__
    is_in_place = bool(kwargs.pop("inplace", False)) or (name.endswith("_") and not name.endswith("__"))
    call, tensors = _with_placeholders(function, args, kwargs)
    activations = [each for each in tensors.values() if is_activation(each)]
    if not activations or (is_in_place and not is_activation(result)):
        raise Unsupported("on parameters or buffers")
    x = activations[0]
    is_alone = len(tensors) == 1
    if function in _ELEMENTWISE:
        operation = _elementwise(call, tensors, result, is_activation)
    elif len(activations) < len(tensors):
        raise Unsupported("on parameters or buffers")
    elif function in _DROPOUTS and kwargs["training"] and kwargs["p"]:
        strides = [stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
        order = 0, *sorted(range(1, x.ndim), key=lambda axis: (x.shape[axis] > 1, -strides[axis]))
        operation = Operation(kernels.dropout, {"input": x}, {"function": function, "p": kwargs["p"], "order": order})
    elif function in _DROPOUTS or function in _RESHAPES:
        if not is_alone or (result.dtype, result.device) != (x.dtype, x.device):
            raise Unsupported("to change a tensor's dtype or device")
        operation = Operation(kernels.reshape, {"input": x}, {"shape": tuple(result.shape[1:])})
    elif function in (functional.max_pool2d, torch.max_pool2d) and x.ndim == 4:
        operation = _layer(function, args, kwargs)
    else:
        _check_rows_apart(call, tensors)
        operation = Operation(kernels.rowwise, tensors, {"call": call})
    return replace(operation, is_in_place=is_in_place)


def _elementwise(
    call: Call, tensors: dict[str, Tensor], result: Tensor, is_activation: Callable[[Tensor], bool]
) -> Operation:
    name = _ELEMENTWISE[call.function]
    if name in kernels.DERIVATIVES and len(call.args) == 1:
        return Operation(kernels.activation, {"input": next(iter(tensors.values()))}, {"name": name, **call.kwargs})
    for each in tensors.values():
        has_rows = each.ndim == result.ndim and (is_activation(each) or len(each) > 1)
        if has_rows != is_activation(each):
            raise Unsupported(MIXES_ROWS)
    if call.function.__name__ == f"{name}_":
        call = replace(call, function=getattr(Tensor, name, None) or getattr(functional, name))
    return Operation(kernels.elementwise, tensors, {"call": call})


def _with_placeholders(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Call, dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}

    def held(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            name = f"tensor_{len(tensors)}"
            tensors[name] = argument
            return Placeholder(name)
        is_list = isinstance(argument, list | tuple) and any(map(torch.is_tensor, argument))
        return [held(each) for each in argument] if is_list else argument

    return Call(function, tuple(map(held, args)), {name: held(each) for name, each in kwargs.items()}), tensors


def _check_rows_apart(call: Call, tensors: dict[str, Tensor]) -> None:
    """Raise Unsupported if the call mixes rows. One trial settles it: the arguments decide that, and not the values."""
    generator = torch.Generator().manual_seed(0)
    rows = {name: torch.rand(3, *each.shape[1:], generator=generator) for name, each in tensors.items()}
    try:
        together = call(rows)
        apart = torch.cat([call({name: each[row : row + 1] for name, each in rows.items()}) for row in range(3)])
        are_apart = together.shape == apart.shape and len(together) == 3 and torch.allclose(together, apart, 1e-3, 1e-5)
    except (RuntimeError, IndexError, TypeError, ValueError):
        are_apart = False
    if call.function is Tensor.__getitem__:  # `x[:10]` would pass the trial.
        index = call.args[1]
        of_rows = index[0] if isinstance(index, tuple) else index
        are_apart &= len(tensors) == 1 and of_rows in (slice(None), ...)
    if not are_apart:
        raise Unsupported(MIXES_ROWS)
