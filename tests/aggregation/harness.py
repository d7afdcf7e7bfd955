"""Updates by hand, and runs in which only a stage moves the model."""

import functools

import numpy as np

import fedloom
from fedloom.aggregation.attacks.stage import AttackStage
from fedloom.aggregation.stage import RunPlan
from fedloom.core.messages import ClientTask, Trained
from tests.tiny import experiment, flat, start

PLAN = RunPlan()


def trained(delta, client=0, **fields):
    """A task, and its result with this update."""
    task = ClientTask(client, np.zeros(len(delta), np.float32), np.empty(0), **fields)
    return task, task.result(Trained(np.array(delta, np.float32), task.buffers, 0.0, {}))


def after(stage, values, **fields):
    task, result = trained(values, **fields)
    stage.process([(task, result)])
    return result


@functools.cache
def setup_of_ten_classes():
    return start(experiment(classes=10)).context.setup


def attack_stage(options, clients, seed=0):
    return AttackStage(options, options.build(), setup_of_ten_classes(), clients, seed)


def total_of(aggregator, values, weights=None):
    """`values` is a list, or a mapping by client."""
    total = aggregator.zero()
    for client, value in values.items() if isinstance(values, dict) else enumerate(values):
        weight = 1.0 if weights is None else weights[client]
        total = aggregator.accumulate(total, client, np.array(value, np.float32), weight)
    return total


def combined(aggregator, values, weights=None):
    return aggregator.report(total_of(aggregator, values, weights))


def run(overrides, **data):
    return fedloom.simulate(experiment(overrides, **data))


def noise_of(overrides, **data):
    """The 6,003 weights after one round that starts from zero and does not learn."""
    still = {"model.init": "zeros", "train.optimizer.learning_rate": 0, "stop.rounds": 1}
    return flat(run(still | overrides, features=2000, **data).weights)
