"""Code that holds the module which is given as the model sees the copy that trains, or is refused."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import fedloom
from tests import tiny

pytest_plugins = ["tests.lab"]

DECAY = 0.5


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def penalized(net):
    def loss(outputs, targets):
        penalty = sum(each.square().sum() for each in net.parameters())
        return functional.cross_entropy(outputs, targets) + DECAY / 2 * penalty

    return loss


class Penalty(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, outputs, targets):
        return penalized(self.net)(outputs, targets)


class Holding(fedloom.Client):
    def __init__(self, net):
        self.net = net


def weights(overrides):
    return tiny.flat(fedloom.simulate(tiny.experiment(overrides)).weights)


@pytest.mark.parametrize("as_option", [lambda net: net, lambda net: lambda spec: net], ids=["instance", "factory"])
def test_a_penalty_on_the_models_parameters_is_weight_decay(as_option):
    net = network()
    expected = weights({"model": network(), "train.optimizer.weight_decay": DECAY})
    assert weights({"model": as_option(net), "train.loss": penalized(net)}) == pytest.approx(expected, abs=1e-5)
    assert torch.equal(net[0].weight, network()[0].weight)


@pytest.mark.parametrize(
    "holder",
    [
        lambda net: {"train.loss": Penalty(net)},
        lambda net: {"train.loss": penalized(net), "client": "FedSAM"},
        lambda net: {"evaluation.metrics": [lambda outputs, targets: float(net[0].weight.norm())]},
        lambda net: {"client": Holding(net[0])},
    ],
    ids=["a loss that is a module", "a loss under a method", "a metric", "a client with one layer"],
)
def test_whatever_would_not_see_the_model_train_is_refused(holder):
    net = network()
    with pytest.raises(fedloom.InputError, match="hold the same module"):
        weights({"model": net} | holder(net))


def test_a_loss_that_holds_the_model_in_a_global_of_an_installed_module_is_refused(lab):
    source = """
import torch
NET = torch.nn.Linear(4, 3)
def build(spec): return NET
def loss(outputs, targets): return torch.nn.functional.cross_entropy(outputs, targets) + NET.weight.square().sum()
"""
    lab.write({"models.py": source})
    with pytest.raises(fedloom.InputError, match="hold the same module"):
        weights({"model": lab.option("models:build"), "train.loss": f"{lab.name}.models:loss"})


def test_a_teacher_that_is_a_copy_is_welcome():
    net = network()
    held = weights({"model": net, "client": Holding(copy.deepcopy(net))})
    assert held == pytest.approx(weights({"model": net}), abs=1e-5)
