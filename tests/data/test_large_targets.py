"""A regression trains whatever the size of its targets, and is reported in their own units."""

import numpy as np
import pytest
import torch

import fedloom
from fedloom import Data, InputError
from tests.data.helpers import load_data
from tests.data.simulated import X, held_out, last, options, simulate

UNIT = X.astype(float) @ [0.6, -0.8, 0]
PRICES = 1e6 + 2e5 * UNIT


def absolute_error(outputs, y):
    return (outputs.squeeze(-1) - y).abs().mean()


@pytest.mark.parametrize("trainer", ["auto", "plain"])
@pytest.mark.parametrize(("mean", "std"), [(1e6, 2e5), (2000, 10), (0, 1e-5)], ids=["prices", "years", "tiny"])
def test_it_trains_and_is_scored_in_its_own_units(mean, std, trainer):
    result = simulate(held_out(mean + std * UNIT), model="mlp", trainer=trainer, metrics=[absolute_error])
    rmse = last(result, "test_rmse")
    assert 1e-3 * std < rmse < 0.2 * std
    assert last(result, "test_loss") == pytest.approx(rmse**2, rel=1e-3)
    assert rmse / 2 < last(result, "test_absolute_error") <= rmse


def test_targets_of_a_usual_size_are_left_as_they_are():
    ours, unscaled = (simulate(held_out(5 + UNIT), data={"standardize_targets": each}) for each in (None, False))
    assert ours.weights_sha256 == unscaled.weights_sha256


def test_a_loss_of_ones_own_gets_the_targets_as_they_are_unless_asked():
    def mean_target(outputs, y):
        return 0 * outputs.sum() + y.mean()

    def trained_on(standardize):
        result = simulate(held_out(PRICES), loss=mean_target, rounds=1, data={"standardize_targets": standardize})
        return last(result, "train_loss")

    assert trained_on(None) == pytest.approx(PRICES[:200].mean(), rel=1e-4)
    assert trained_on(True) == pytest.approx(0, abs=1e-4)


def test_the_scaling_is_that_of_the_training_rows_alone():
    data = Data(([1, 2], [[1000.0, 7], [3000.0, 7]]), ([3], [[5000.0, 8]]), clients=[0, 0])
    shards = load_data(data)
    scaling = shards.spec.target_form.scaling
    assert (scaling.mean, scaling.std) == ((2000, 7), (1000, 1))
    assert "1000 × output + 2000" in shards.notes[0]
    assert load_data(Data(([1, 2], [1.5, 2.5]), ([3], [1e9]))).spec.target_form.scaling is None
    with pytest.raises(InputError, match="standardize_targets is for regression"):
        load_data(Data((X, X.argmax(1))), standardize_targets=True)


@pytest.mark.system
def test_the_loaded_model_predicts_in_the_targets_own_units(runtime):
    result = fedloom.run(options(held_out(PRICES), model="mlp"))
    model = fedloom.load_model(result.run_id)
    with torch.no_grad():
        predicted = model(model.preprocess(X[200:]))[:, 0].numpy()
    rmse = np.sqrt(np.mean((predicted - PRICES[200:]) ** 2))
    assert rmse == pytest.approx(last(result, "test_rmse"), rel=1e-3)
    assert rmse < 4e4
