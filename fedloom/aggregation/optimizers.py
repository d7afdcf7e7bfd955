"""Server optimizers. Each takes the strategy's change Δ as the pseudo-gradient −Δ."""

from typing import Any

import numpy as np

from fedloom.numeric import Array
from fedloom.options import server as options
from fedloom.training.layout import Layout

OptimizerState = dict[str, Any]


class ServerOptimizer:
    def __init__(self, server: options.ServerOptions, layout: Layout) -> None:
        self.options = server.optimizer

    def step(self, weights: Array, change: Array, state: OptimizerState) -> Array:
        """The new weights. `state` starts empty, and is updated in place."""
        rule = self.options
        match rule:
            case options.ServerSgd():
                direction = change
            case options.ServerMomentum():
                direction = _momentum(rule, change, state)
            case _:
                direction = _adaptive(rule, change, state)
        return np.asarray(weights + (direction if rule.learning_rate == 1 else rule.learning_rate * direction))


def _momentum(rule: options.ServerMomentum, change: Array, state: OptimizerState) -> Array:
    velocity: Array = rule.momentum * state.get("velocity", 0.0) + change
    state["velocity"] = velocity
    return change + rule.momentum * velocity if rule.nesterov else velocity


def _adaptive(
    rule: options.FedAdagrad | options.FedAdam | options.FedYogi, change: Array, state: OptimizerState
) -> Array:
    """Reddi et al. 2021, algorithm 2, from zero moments."""
    second, squared = state.get("second", 0.0), np.square(change)
    match rule:
        case options.FedAdagrad():
            second = second + squared
        case options.FedAdam():
            second = rule.beta2 * second + (1 - rule.beta2) * squared
        case options.FedYogi():
            second = second - (1 - rule.beta2) * squared * np.sign(second - squared)
    first = rule.beta1 * state.get("first", 0.0) + (1 - rule.beta1) * change
    state.update(first=first, second=second)
    return np.asarray(first / (np.sqrt(second) + rule.tau))
