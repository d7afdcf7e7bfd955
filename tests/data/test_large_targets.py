"""A regression trains whatever the size of its targets, and is reported in their own units."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fedloom
from fedloom import Data, InputError
from fedloom.models.mlp import Mlp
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


def plain_rmse(module, weights, y):
    module.load_state_dict(weights)
    with torch.no_grad():
        return float((module(torch.tensor(X[200:]))[:, 0] - torch.tensor(y[200:])).square().mean().sqrt())


@pytest.mark.parametrize("others", [{}, {"server": {"shards": 2}}], ids=["dense", "sharded"])
def test_the_weights_give_the_reported_figure_in_plain_pytorch(others):
    result = simulate(held_out(PRICES), model={"type": "mlp", "hidden": [8]}, rounds=3, **others)
    assert plain_rmse(Mlp(3, [8], 1), result.weights, PRICES) == pytest.approx(last(result, "test_rmse"), rel=1e-3)
    assert last(result, "test_rmse") < 1e5


def test_so_do_the_personal_weights():
    result = simulate(held_out(PRICES, test_clients=np.zeros(40, int)), client="Ditto", rounds=2)
    rmse = plain_rmse(nn.Linear(3, 1), result.personal_weights(0), PRICES)
    assert rmse == pytest.approx(last(result, "personal_test_rmse"), rel=1e-3)


def test_a_run_goes_on_from_the_weights_of_another(tmp_path):
    first = simulate(held_out(PRICES), rounds=1)
    safetensors.torch.save_file(first.weights, tmp_path / "weights.safetensors")
    model = {"type": "linear", "init": str(tmp_path / "weights.safetensors")}
    second = simulate(held_out(PRICES), model=model, rounds=1)
    assert last(second, "test_rmse") < last(first, "test_rmse")


class ScalesItself(nn.Linear):
    def __init__(self, spec=None):
        super().__init__(3, 1)

    def forward(self, x):
        return 300 + super().forward(x)


def test_a_model_of_ones_own_gets_the_targets_as_they_are():
    y = 300 + UNIT
    result = simulate(held_out(y), model=ScalesItself)
    assert last(result, "test_rmse") < 0.05
    assert plain_rmse(ScalesItself(), result.weights, y) < 0.05


class ReportsItsTargets(fedloom.Client):
    def train(self, task):
        task.report(mean_target=task.targets.mean())
        return task.fit(task.weights)


class BringsItsClient(fedloom.Strategy):
    def make_client(self):
        return ReportsItsTargets()


class OnlyAverages(fedloom.Strategy):
    pass


def of_all_clients(strategy):
    return {"type": "python", "factory": strategy, "fraction_of_clients_per_round": 1}


@pytest.mark.parametrize("method", [{"client": ReportsItsTargets}, {"strategy": of_all_clients(BringsItsClient)}])
def test_so_does_a_client_of_ones_own(method):
    result = simulate(held_out(300 + UNIT), rounds=1, **method)
    assert last(result, "client_mean_target") == pytest.approx(300, abs=0.5)


def test_a_strategy_that_sees_no_targets_trains_as_fedavg_does():
    own = simulate(held_out(PRICES), rounds=2, strategy=of_all_clients(OnlyAverages))
    assert own.weights_sha256 == simulate(held_out(PRICES), rounds=2).weights_sha256
