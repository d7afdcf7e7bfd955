from pathlib import Path

import numpy as np
import pytest
import torch

import fedloom
from fedloom.core.errors import InputError
from fedloom.models.wide_and_deep import WideAndDeep
from fedloom.options.loading import load_experiment
from tests import tiny
from tests.model_stores.support import simulate

EXAMPLE = Path(__file__).parents[2] / "examples/movies.yaml"


def test_each_id_adds_its_wide_weight_to_the_deep_part():
    model, ids = WideAndDeep(10, fields=2, embedding=3, hidden=[4], outputs=1), torch.tensor([[1, 7], [2, 2]])
    deep = model(ids)
    torch.testing.assert_close(deep, model.head(model.deep.weight[ids]))
    model.wide.weight.data[:, 0] = torch.arange(10)
    torch.testing.assert_close(model(ids) - deep, torch.tensor([[8.0], [4.0]]))


def test_it_learns_clicks():
    history = simulate({"train.optimizer.learning_rate": 1, "stop.rounds": 12}, clicks=True).history
    assert history["test_auc"].iloc[-1] > 0.7
    assert history["test_loss"].iloc[-1] < np.log(2)


def test_it_takes_only_ids():
    with pytest.raises(InputError, match="wide_and_deep takes rows of ids"):
        fedloom.simulate(tiny.experiment({"model": "wide_and_deep"}))


@pytest.mark.system
def test_the_movies_example_beats_the_global_mean_on_a_slice(real_data, tmp_path):
    lines = (real_data / "movietweetings_100k/ratings.dat").read_text().splitlines(keepends=True)
    (tmp_path / "ratings.dat").write_text("".join(lines[:6000]))
    sliced = {"data.source.path": str(tmp_path / "ratings.dat"), "strategy.fraction_of_clients_per_round": 0.25}
    options = load_experiment(EXAMPLE, sliced | {"stop.rounds": 15})
    last, data = fedloom.simulate(options).history.iloc[-1], tiny.start(options).shards
    assert last["test_rmse"] < 0.98 * np.sqrt(np.mean((data.test.y - data.train.y.mean()) ** 2))
    assert last["bytes_vs_dense"] < 0.1
