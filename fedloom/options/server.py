"""How the server steps."""

from typing import Annotated, Literal

from pydantic import Field

from fedloom.options.base import Choice, Options


class ServerSgd(Options):
    """Add the aggregated update, scaled. At rate 1 this is the strategy's own rule."""

    type: Literal["sgd"] = "sgd"
    learning_rate: float = Field(1.0, gt=0, description="The step size.")


class ServerMomentum(Options):
    """FedAvgM (Hsu et al. 2019)."""

    type: Literal["momentum"] = "momentum"
    learning_rate: float = Field(1.0, gt=0, description="The step size.")
    momentum: float = Field(0.9, ge=0, lt=1, description="Decay of the accumulated update.")
    nesterov: bool = Field(False, description="Look one step ahead.")


class Adaptive(Options):
    learning_rate: float = Field(0.01, gt=0, description="The step size.")
    beta1: float = Field(0.9, ge=0, lt=1, description="Decay of the first moment.")
    tau: float = Field(0.001, gt=0, description="Added to the denominator: the degree of adaptivity.")


class FedAdagrad(Adaptive):
    """Reddi et al. 2021."""

    type: Literal["fedadagrad"] = "fedadagrad"
    beta1: float = Field(0.0, ge=0, lt=1, description="Decay of the first moment.")


class FedAdam(Adaptive):
    """Reddi et al. 2021, without bias correction."""

    type: Literal["fedadam"] = "fedadam"
    beta2: float = Field(0.99, ge=0, lt=1, description="Decay of the second moment.")


class FedYogi(Adaptive):
    """Reddi et al. 2021, without bias correction."""

    type: Literal["fedyogi"] = "fedyogi"
    beta2: float = Field(0.99, ge=0, lt=1, description="Decay of the second moment.")


AnyServerOptimizer = Annotated[ServerSgd | ServerMomentum | FedAdagrad | FedAdam | FedYogi, Choice("sgd")]


class ServerOptions(Options):
    """How the server turns an aggregated update into a step."""

    optimizer: AnyServerOptimizer = Field(
        ServerSgd(), description="Takes each change that the strategy makes."
    )
