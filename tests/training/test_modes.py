"""Layers that the factory left in evaluation mode either stay so, or the run is refused."""

import pytest
from torch import nn

import fedloom
from tests import tiny
from tests.training.test_users_models import options


def layers():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Linear(5, 3))


def with_dropout_off(kind=nn.Sequential):
    module = kind(*layers())
    module[2].eval()
    return module


class KeepingDropoutOff(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[2].eval()
        return self


def bits(build):
    return fedloom.simulate(options(build)).weights_sha256


def test_dropout_that_training_would_switch_on_again_is_refused():
    with pytest.raises(fedloom.InputError, match=r"left 2 in evaluation mode.*override train\(\)"):
        tiny.start(options(with_dropout_off))


def test_the_advice_is_true():
    assert bits(lambda: with_dropout_off().train()) == bits(layers)
    assert bits(lambda: with_dropout_off(KeepingDropoutOff)) != bits(layers)


def test_a_model_that_is_all_in_evaluation_mode_trains_as_usual():
    assert bits(lambda: layers().eval()) == bits(layers)
