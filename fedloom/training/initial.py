"""Building a run's model as it is before the first round, and loading weights into it from a file."""

import contextlib
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import fsspec
import safetensors.torch
import torch
from torch import nn

from fedloom.core.errors import InputError
from fedloom.core.options import matching
from fedloom.core.randomness import stream
from fedloom.data.shards import Spec
from fedloom.training.architectures import build_module
from fedloom.training.isolation import isolated, seed_globals
from fedloom.training.model_options import Model
from fedloom.training.target_units import to_training_units

CPU = torch.device("cpu")


def initial_module(model: Model, spec: Spec, seed: int) -> nn.Module:
    """The run's module, with its initial weights and with the frozen parameters marked."""
    with isolated(CPU):
        seed_globals(stream(seed, "initial weights"), CPU)
        try:
            module = build_module(model, spec)
        except (MemoryError, RuntimeError) as error:
            if not re.search("can't allocate memory|size calculation overflowed|^$|Unable to allocate", str(error)):
                raise
            raise InputError(f"The model does not fit in this machine's memory. Make it smaller. ({error})") from None
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise InputError("The model has TorchScript in it, which cannot be sent to the workers. Use the plain module.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise InputError("The model has lazy layers. Size them from spec.input_shape, or call it once in its factory.")
    if model.init == "zeros":
        for parameter in module.parameters():
            nn.init.zeros_(parameter)
    elif model.init_file:
        load_weights(module, model.init_file)
        to_training_units(module, model, spec)
    frozen = tensors_matching(model.frozen_patterns, module, "model.frozen")
    for name, parameter in module.named_parameters():
        if name in frozen:
            parameter.requires_grad_(False)
    return module


def tensors_matching(patterns: Iterable[str], module: nn.Module, option: str) -> frozenset[str]:
    """The parameters and buffers that any of the patterns names. A tied one goes by its first name."""
    every = dict(
        itertools.chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    )
    first_names = {id(each): name for name, each in reversed(every.items())}
    return frozenset(first_names[id(every[name])] for each in patterns for name in matching(each, every, option))


@contextlib.contextmanager
def local_weights_file(location: str) -> Iterator[Path]:
    """The safetensors file that `model.init` names, on this machine."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            path = Path(location)
            if "://" in location:
                files, remote = fsspec.url_to_fs(location)
                path = Path(folder, "weights")
                files.get_file(remote, str(path))
            safetensors.safe_open(path, "pt")
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(
                f"model.init: cannot read {location} ({error}). Give default, zeros, or a safetensors file."
            ) from None
        yield path


def load_weights(module: nn.Module, location: str) -> None:
    with local_weights_file(location) as path:
        fit_weights(module, safetensors.torch.load_file(path), location)


def fit_weights(module: nn.Module, saved: dict[str, torch.Tensor], location: str) -> None:
    # A file may hold tied weights under one of their names.
    wanted = module.state_dict()
    by_address = {tensor.data_ptr(): saved[name] for name, tensor in wanted.items() if name in saved}
    tied = {name: by_address[each.data_ptr()] for name, each in wanted.items() if each.data_ptr() in by_address}
    try:
        module.load_state_dict(tied | saved)
    except RuntimeError as error:
        raise InputError(f"model.init: {location} does not fit the model. {first_mismatch(error)}") from None


def first_mismatch(error: RuntimeError) -> str:
    """The first thing that an error of `load_state_dict` found wrong, on one line."""
    return " ".join(str(error).split("\n")[1].split())
