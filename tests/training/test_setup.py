"""What a model is given, and what of it reaches the workers."""

import dataclasses
import pickle

import numpy as np
import torch
from torch import nn

import fedloom
from fedloom.engine.simulate import finish
from fedloom.training.plain import PlainTrainer
from tests import tiny
from tests.training.cases import Case, results_of


class TwoInputs(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


def test_rows_with_named_fields_are_a_batch_of_keyword_arguments():
    whole = Case(lambda: nn.Linear(6, 3), train={"trainer": "plain"})
    (task,) = whole.tasks([9])
    named = Case(lambda: nn.Linear(6, 3), train={"trainer": "plain"})
    named.setup.module.__class__ = TwoInputs
    x = task.x.view([("left", "f4", 2), ("right", "f4", 4)])[:, 0]
    (found,) = results_of(PlainTrainer(named.setup), [dataclasses.replace(task, x=x)])
    np.testing.assert_array_equal(found.delta, whole.train([task])[0].delta)


class OnAFrozenBase(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.base = nn.Linear(spec.input_shape[0], 50_000).requires_grad_(False)
        self.base.weight.data = self.base.weight.data.T.contiguous().T
        self.head = nn.Linear(50, spec.outputs)

    def forward(self, x):
        return self.head(self.base(x).view(len(x), 50, -1).mean(2))


def test_frozen_weights_reach_the_workers_without_being_pickled(two_workers):
    options = tiny.experiment({"model": {"type": "python", "factory": f"{__file__}:OnAFrozenBase"}})
    run = tiny.start(options, two_workers)
    base = run.context.setup.module.base
    pickled = pickle.dumps(run.context)
    assert len(pickled) < base.weight.nbytes / 20
    theirs = pickle.loads(pickled).setup.module.base.weight
    assert torch.equal(theirs, base.weight)
    assert theirs.stride() == base.weight.stride()
    assert finish(run).weights_sha256 == fedloom.simulate(options).weights_sha256
