import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from fedloom.data.shards import Spec
from fedloom.models.mlp import Mlp
from fedloom.training.choice import dense_layers
from fedloom.training.layout import join
from fedloom.training.private import PrivateTrainer
from tests.tiny import experiment, start
from tests.training.cases import VECTORS, Case, assert_close, between

RADIUS = 1.5
TOKENS = Spec((4,), 7, "next_token", vocabulary=7)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(7, 3, padding_idx=0), nn.LSTM(3, 7, batch_first=True)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return 9 * self.lstm(self.embedding(x))[0]


MODELS = {
    "dense": (lambda: between(nn.ReLU(), nn.Linear(5, 5, bias=False), nn.ReLU()), VECTORS, "_of_layers"),
    "regression": (lambda: nn.Linear(6, 2), Spec((6,), 2, "regression"), "_of_layers"),
    "normalized": (lambda: between(nn.LayerNorm(5)), VECTORS, "_under_vmap"),
    "recurrent": (Recurrent, TOKENS, "_in_turn"),
}


def private(build, spec=VECTORS, radius=RADIUS, **train):
    case = Case(build, spec, {"trainer": "plain"} | train)
    case.trainer = PrivateTrainer(case.setup, radius, dense_layers(case.setup))
    return case


def task_of(case, size, multiplier=0.0):
    (task,) = case.tasks([size])
    return dataclasses.replace(task, thresholds={"noise_multiplier": multiplier})


def by_the_book(case, task, radius):
    """Δ without noise, and the norm of every gradient on the way."""
    setup, weights, norms = case.setup, task.weights.copy(), []
    for rows in case.trainer.batches(task):
        setup.layout.write(setup.module, weights, task.buffers)
        for row in rows:
            loss = setup.loss(setup.module(setup.inputs(task.x[[row]])), setup.targets(task.y[[row]]))
            gradient = join(torch.autograd.grad(loss, list(setup.module.parameters()), materialize_grads=True))
            norms.append(np.linalg.norm(gradient))
            weights -= task.learning_rate * gradient / max(1, norms[-1] / radius) / setup.options.batch_size
    return weights - task.weights, norms


@pytest.mark.parametrize("model", MODELS)
def test_each_example_is_clipped_on_its_own_and_the_sum_divided_by_the_expected_batch(model):
    build, spec, way = MODELS[model]
    unclipped = private(build, spec)
    radius = float(np.median(by_the_book(unclipped, task_of(unclipped, 14), np.inf)[1]))
    case = private(build, spec, radius)
    task = task_of(case, 14)
    wanted, norms = by_the_book(case, task, radius)
    assert case.trainer.clipped_sums.__name__ == way
    assert min(norms) < radius < max(norms)
    assert_close(case.train([task])[0].delta, wanted)


def test_batches_are_poisson():
    case = private(lambda: nn.Linear(6, 3), epochs=400, batch_size=2)
    batches = case.trainer.batches(task_of(case, 9))
    sizes, rate = np.array([len(rows) for rows in batches]), 2 / 9
    assert len(batches) == 400 * 5
    assert all(len(set(rows)) == len(rows) for rows in batches)
    assert (sizes.mean(), sizes.var()) == pytest.approx((2, 2 * (1 - rate)), rel=0.08)
    assert np.bincount(np.concatenate(batches)) / len(batches) == pytest.approx([rate] * 9, abs=0.03)


def test_every_step_has_fresh_noise_of_deviation_z_r_even_an_empty_one():
    case = private(lambda: nn.Linear(2000, 3), Spec((2000,), 3, "classification"), batch_size=1)
    task = task_of(case, 16, multiplier=300.0)
    assert any(not len(rows) for rows in case.trainer.batches(task))
    deviation = task.learning_rate * 300 * RADIUS * 16**0.5
    assert case.train([task])[0].delta.std() == pytest.approx(deviation, rel=0.03)


@pytest.mark.parametrize("build", [MODELS["dense"][0], MODELS["normalized"][0], lambda: between(nn.Dropout(0.1))])
@pytest.mark.parametrize("value", [np.nan, 3e38, 1e15])
def test_one_example_moves_a_step_by_no_more_than_the_radius(build, value):
    case = private(build, batch_size="full")
    task = task_of(case, 5)
    spoilt = task.x.copy()
    spoilt[2] = value
    first, second = (case.train([dataclasses.replace(task, x=x)])[0].delta for x in (task.x, spoilt))
    assert np.linalg.norm(first - second) <= task.learning_rate * 2 * RADIUS / 5


def test_a_run_takes_it_with_the_fast_path_for_dense_layers():
    run = start(experiment({"privacy": {"type": "example", "noise_multiplier": 1}, "model": "mlp"}))
    trainer, _ = run.context.architecture.chosen_trainer
    assert isinstance(trainer.setup.module, Mlp)
    assert trainer.clipped_sums == trainer._of_layers
