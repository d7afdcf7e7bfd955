"""Which model, and its initial weights."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from fedloom.options.base import Choice, Location, Options, Python


class Initialized(Options):
    init: Literal["default", "zeros"] | Location = Field(
        "default", union_mode="left_to_right", description="default, zeros, or a safetensors file."
    )


class Linear(Initialized):
    """One dense layer: logistic or linear regression."""

    type: Literal["linear"] = "linear"


class Mlp(Initialized):
    """Dense layers with ReLU. The default is McMahan's 2NN."""

    type: Literal["mlp"] = "mlp"
    hidden: list[PositiveInt] = Field([200, 200], description="The width of each hidden layer.")


class Cnn(Initialized):
    """McMahan's CNN: two 5×5 convolutions of 32 and 64 channels, each pooled, then 512 units."""

    type: Literal["cnn"] = "cnn"


class PythonModel(Initialized, Python):
    """Your own module, from `factory(spec, **args)`."""

    type: Literal["python"] = "python"


Model = Annotated[Linear | Cnn | Mlp | PythonModel, Choice("linear")]
