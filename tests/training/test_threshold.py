"""A model of two classes with one output a row is read as its loss means it, whatever the range of its outputs."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedloom.data.shards import Spec
from fedloom.training.layout import WeightLayout
from fedloom.training.options import TrainOptions
from fedloom.training.scoring import score
from fedloom.training.setup import TrainingSetup


def clamped(p, y):
    return -(y * p.clamp(min=1e-7).log() + (1 - y) * (1 - p).clamp(min=1e-7).log()).mean()


def focal(p, y):
    right = torch.where(y == 1, p, 1 - p)
    return (-((1 - right) ** 2) * right.clamp(min=1e-6).log()).mean()


def dice(p, y):
    return 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)


def jaccard(p, y):
    return 1 - (p * y).sum() / (p + y - p * y).sum()


OF_PROBABILITIES = {
    "bce": functional.binary_cross_entropy,
    "clamped": clamped,
    "smoothed": lambda p, y: clamped(p, 0.9 * y + 0.05),
    "clamped first": lambda p, y: functional.binary_cross_entropy(p.clamp(0.01, 0.99), y),
    "bare logs": lambda p, y: -(y * p.log() + (1 - y) * (1 - p).log()).mean(),
    "focal": focal,
    "dice": dice,
    "negative dice": lambda p, y: dice(p, y) - 1,
    "jaccard": jaccard,
    "brier": functional.mse_loss,
}
OF_LOGITS = {
    "bce": functional.binary_cross_entropy_with_logits,
    "weighted": lambda o, y: functional.binary_cross_entropy_with_logits(o, y, pos_weight=torch.tensor(50.0)),
    "smoothed": lambda o, y: functional.binary_cross_entropy_with_logits(o, 0.8 * y + 0.1),
    "focal": lambda o, y: focal(o.sigmoid(), y),
    "dice": lambda o, y: dice(o.sigmoid(), y),
    "balanced": lambda o, y: functional.softplus(o[y == 0]).mean() + functional.softplus(-o[y == 1]).mean(),
    "hinge": lambda o, y: (1 - o * (2 * y - 1)).relu().mean(),
    "perceptron": lambda o, y: (-o * (2 * y - 1)).relu().mean(),
    "squares of signs": lambda o, y: functional.mse_loss(o, 2 * y - 1),
}


def says_yes(loss, outputs, task="classification"):
    """Which of these outputs are scored as a yes."""
    module = nn.Linear(1, 1)
    nn.init.ones_(module.weight)
    nn.init.zeros_(module.bias)
    spec = Spec((1,), 2 if task == "classification" else 1, task)

    def own_loss(outputs, y):
        return loss(outputs.flatten(), y.float().flatten())

    setup = TrainingSetup(module, WeightLayout.of(module), own_loss, TrainOptions(), spec, 1, torch.device("cpu"))
    y = np.ones((len(outputs), *spec.kind.row_shape(1)), np.int64)
    return score(setup, np.float32(outputs)[:, None], y, keep_outputs=False).by_row.tolist()


@pytest.mark.parametrize("task", ["classification", "multi_label"])
@pytest.mark.parametrize("name", OF_PROBABILITIES)
def test_a_probability_says_yes_above_a_half(name, task):
    assert says_yes(OF_PROBABILITIES[name], [0.2, 0.8], task) == [0, 1]


@pytest.mark.parametrize("task", ["classification", "multi_label"])
@pytest.mark.parametrize("name", OF_LOGITS)
def test_a_logit_says_yes_above_zero_even_if_all_lie_between_zero_and_one(name, task):
    assert says_yes(OF_LOGITS[name], [0.2, 0.8], task) == [1, 1]
    assert says_yes(OF_LOGITS[name], [0.2], task) == [1]


def test_a_regression_on_zero_and_one_says_yes_above_a_half_whatever_its_range():
    assert says_yes(functional.mse_loss, [-0.3, 0.2, 1.4]) == [0, 0, 1]


def test_the_range_decides_where_the_loss_does_not():
    def negative_dice(outputs, y):
        return dice(outputs.sigmoid(), y) - 1

    assert says_yes(negative_dice, [-2, 0.2]) == [0, 1]
