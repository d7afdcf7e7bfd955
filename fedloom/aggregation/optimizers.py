"""The server optimizers, element by element. Each takes a round's change Δ as the pseudo-gradient −Δ."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from fedloom.core.numeric import Array
from fedloom.core.options import Choice, Options, Unused

Moments = dict[str, Array]
"""What an optimizer keeps for each weight. All start at zero, and one that is missing is zero."""


class Optimizer(Options):
    """The base class of the server optimizers. A subclass holds its options, and defines `direction`."""

    is_lazy: ClassVar[bool] = False
    """Whether it leaves alone the rows of an embedding table that nobody sent."""

    if TYPE_CHECKING:  # As fields here, they would move to the top of the form.
        type: str
        learning_rate: float

    def step(self, weights: Array, change: Array, moments: Moments, step: int) -> Array:
        """The weights after the server's `step`th step, counted from 1. It puts new arrays in `moments`."""
        direction = self.direction(change, moments, step)
        return np.asarray(weights + (direction if self.learning_rate == 1 else self.learning_rate * direction))

    def direction(self, change: Array, moments: Moments, step: int) -> Array:
        return change


class ServerSgd(Optimizer):
    """Add the aggregated update, scaled. At rate 1 this is the strategy's own rule."""

    type: Literal["sgd"] = "sgd"
    learning_rate: float = Field(1.0, gt=0, description="The step size.")

    is_lazy = True


class ServerMomentum(Optimizer):
    """Momentum on the server, which is FedAvgM (Hsu et al. 2019)."""

    type: Literal["momentum"] = "momentum"
    learning_rate: float = Field(1.0, gt=0, description="The step size.")
    momentum: float = Field(0.9, ge=0, lt=1, description="Decay of the accumulated update.")
    nesterov: bool = Field(False, description="Look one step ahead.")

    def unused(self) -> Iterator[Unused]:
        if not self.momentum:
            yield Unused((".nesterov",), "there is no momentum to look ahead by")

    def direction(self, change: Array, moments: Moments, step: int) -> Array:
        velocity = self.momentum * moments.get("velocity", 0.0) + change
        moments["velocity"] = velocity
        return change + self.momentum * velocity if self.nesterov else velocity


class Adaptive(Optimizer):
    """The base class of FedAdagrad, FedAdam and FedYogi, which differ in how they update the second moment."""

    learning_rate: float = Field(0.01, gt=0, description="The step size.")
    beta1: float = Field(0.9, ge=0, lt=1, description="Decay of the first moment.")
    tau: float = Field(0.001, gt=0, description="Added to the denominator: the degree of adaptivity.")

    @abstractmethod
    def second_moment(self, second: Array | float, squared: Array) -> Array: ...

    def direction(self, change: Array, moments: Moments, step: int) -> Array:
        """The direction of algorithm 2 in Reddi et al. 2021, with moments that start at zero."""
        second = self.second_moment(moments.get("second", 0.0), np.square(change))
        first = self.beta1 * moments.get("first", 0.0) + (1 - self.beta1) * change
        moments.update(first=first, second=second)
        return np.asarray(first / (np.sqrt(second) + self.tau))


class FedAdagrad(Adaptive):
    """Adagrad on the server (Reddi et al. 2021)."""

    type: Literal["fedadagrad"] = "fedadagrad"
    beta1: float = Field(0.0, ge=0, lt=1, description="Decay of the first moment.")

    def second_moment(self, second: Array | float, squared: Array) -> Array:
        return np.asarray(second + squared)


class FedAdam(Adaptive):
    """Adam on the server, without bias correction (Reddi et al. 2021)."""

    type: Literal["fedadam"] = "fedadam"
    beta2: float = Field(0.99, ge=0, lt=1, description="Decay of the second moment.")

    def second_moment(self, second: Array | float, squared: Array) -> Array:
        return np.asarray(self.beta2 * second + (1 - self.beta2) * squared)


class FedYogi(Adaptive):
    """Yogi on the server, without bias correction (Reddi et al. 2021)."""

    type: Literal["fedyogi"] = "fedyogi"
    beta2: float = Field(0.99, ge=0, lt=1, description="Decay of the second moment.")

    def second_moment(self, second: Array | float, squared: Array) -> Array:
        return np.asarray(second - (1 - self.beta2) * squared * np.sign(second - squared))


class BiasCorrected(Optimizer):
    """The base class of the server's Adam and its lazy form."""

    learning_rate: float = Field(0.001, gt=0, description="The step size.")
    beta1: float = Field(0.9, ge=0, lt=1, description="Decay of the first moment.")
    beta2: float = Field(0.999, ge=0, lt=1, description="Decay of the second moment.")
    epsilon: float = Field(1e-8, gt=0, description="Added to the denominator.")

    def direction(self, change: Array, moments: Moments, step: int) -> Array:
        """Adam's direction, in the cheaper form of Kingma and Ba's section 2, whose ε is not bias-corrected."""
        first = self.beta1 * moments.get("first", 0.0) + (1 - self.beta1) * change
        second = self.beta2 * moments.get("second", 0.0) + (1 - self.beta2) * np.square(change)
        moments.update(first=first, second=second)
        correction = math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)
        return np.asarray(correction * first / (np.sqrt(second) + self.epsilon))


class ServerAdam(BiasCorrected):
    """Adam (Kingma and Ba 2015). A table's row keeps moving in the rounds in which nobody sends it."""

    type: Literal["adam"] = "adam"


class LazyAdam(BiasCorrected):
    """Adam on only those rows of a table that were sent, like torch's SparseAdam."""

    type: Literal["lazy_adam"] = "lazy_adam"

    is_lazy = True


class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al. 2013) on the rows sent. It is meant for linear weights that start at zero."""

    type: Literal["ftrl"] = "ftrl"
    learning_rate: float = Field(0.001, gt=0, description="The step size.")
    l1: float = Field(0.0, ge=0, description="A weight is zero until its summed gradient passes this.")
    l2: float = Field(0.0, ge=0, description="The strength of the L2 penalty.")
    initial_accumulator: float = Field(0.1, gt=0, description="Where the sum of squared gradients starts.")
    learning_rate_power: float = Field(-0.5, le=0, description="A weight's rate follows this power of that sum.")

    is_lazy = True

    def step(self, weights: Array, change: Array, moments: Moments, step: int) -> Array:
        """The weights after a step of algorithm 1 in McMahan et al. 2013. `linear` is its z, and `squares` its n."""

        def inverse_rate(squares: Array) -> Array:
            return np.asarray((self.initial_accumulator + squares) ** -self.learning_rate_power / self.learning_rate)

        before = moments.get("squares", np.zeros_like(change))
        squares = before + np.square(change)
        stiffness = inverse_rate(squares)
        linear = moments.get("linear", 0.0) - change - (stiffness - inverse_rate(before)) * weights
        moments.update(squares=squares, linear=linear)
        return np.asarray((np.clip(linear, -self.l1, self.l1) - linear) / (stiffness + 2 * self.l2))


AnyServerOptimizer = Annotated[
    ServerSgd | ServerMomentum | FedAdagrad | FedAdam | FedYogi | ServerAdam | LazyAdam | Ftrl, Choice("sgd")
]
