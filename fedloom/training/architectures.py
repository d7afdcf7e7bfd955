"""The module that the model options name, shaped for the data."""

import math

from torch import nn

from fedloom import user_code
from fedloom.data.shards import Spec
from fedloom.errors import InputError
from fedloom.models.cnn import Cnn
from fedloom.models.linear import Linear
from fedloom.models.mlp import Mlp
from fedloom.options import model as options


def build_module(model: options.Model, spec: Spec) -> nn.Module:
    """Draws its initial weights from torch's global generator, which the caller seeds."""
    if isinstance(model, options.PythonModel):
        module = user_code.call(model.factory, spec, **model.args)
        if not isinstance(module, nn.Module):
            raise InputError(f"{model.factory} must return a torch.nn.Module, not {type(module).__name__}.")
        return module
    if spec.vocabulary is not None:
        raise InputError(f"model.type: {model.type} takes numbers, but this data's inputs are ids.")
    match model:
        case options.Linear():
            return Linear(math.prod(spec.input_shape), spec.outputs)
        case options.Mlp():
            return Mlp(math.prod(spec.input_shape), model.hidden, spec.outputs)
        case options.Cnn():
            if len(spec.input_shape) != 3 or min(spec.input_shape[1:]) < 4:
                raise InputError(
                    f"model.type: cnn takes images of at least 4×4, but this data's inputs have shape "
                    f"{spec.input_shape}. Use linear or mlp."
                )
            channels, height, width = spec.input_shape
            return Cnn(channels, height, width, spec.outputs)
