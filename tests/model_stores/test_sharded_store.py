"""Whole runs, with shards and without."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import fedloom
from fedloom.core.errors import InputError
from fedloom.engine.checkpoints import Checkpoints
from fedloom.model_stores.sharded import remote as remote
from fedloom.storage.store import Store
from fedloom.training.layout import weights_sha256
from tests import tiny
from tests.model_stores.support import GROUPS, TOWERS, USERS, VOCABULARY, experiment, simulate

pytestmark = pytest.mark.system

HALF = {"strategy.fraction_of_clients_per_round": 0.5}
RUNS = {
    "plain SGD": ({}, {}),
    "a user's model": (TOWERS, {}),
    "clicks": ({"data.validation_split": 0.2}, {"clicks": True}),
    "groups": (GROUPS, {}),
    "adam": ({"server.optimizer": {"type": "adam", "learning_rate": 0.02, "epsilon": 1e-4}} | HALF, {}),
    "FedProx with Adam": ({"train.proximal_mu": 0.5, "train.optimizer": {"type": "adam", "epsilon": 1e-3}}, {}),
    "uniform over all": ({"aggregation.weighting": "uniform", "strategy.average_over": "all"}, {}),
    "many cohorts": ({"train.cohort_size": 1}, {}),
    "dropouts": (GROUPS | {"devices.dropout_rate": 0.4, "strategy.min_participants": 6, "stop.rounds": 8}, {}),
    "a deadline": ({"strategy.deadline_ms": 10, "stop.rounds": 7}, {}),
    "rejections": (
        GROUPS | HALF | {"strategy.over_selection": 1.7, "data.standardize_targets": False},
        {"broken": [10, 11]},
    ),
}
OUTCOMES = {"dropouts": "rounds_skipped", "a deadline": "uploads_discarded", "rejections": "uploads_rejected"}


@pytest.mark.parametrize("name", RUNS)
def test_shards_equal_the_dense_run_within_rounding(name):
    overrides, data = RUNS[name]
    dense, sharded = (simulate(overrides, shards, **data) for shards in (None, 3))
    assert list(sharded.weights) == list(dense.weights)
    torch.testing.assert_close(sharded.weights, dense.weights, rtol=0, atol=1e-5)
    pd.testing.assert_frame_equal(sharded.uploads, dense.uploads)
    common = dense.history.columns.drop(["bytes_up", "bytes_down"])
    pd.testing.assert_frame_equal(sharded.history[common], dense.history[common], rtol=1e-4)
    assert sharded.history[OUTCOMES.get(name, "uploads_applied")].iloc[-1] > 0


@pytest.mark.parametrize("overrides", [GROUPS, TOWERS | {"server.optimizer": "adam"}], ids=["groups", "towers"])
def test_any_number_of_shards_gives_the_same_bits(overrides):
    first, *others = (simulate(overrides, shards) for shards in (1, 2, 5, VOCABULARY + 1))
    for other in others:
        assert other.weights_sha256 == first.weights_sha256
        assert other.history["test_rmse"].tolist() == first.history["test_rmse"].tolist()


def test_a_model_that_draws_while_it_is_scored_repeats_its_scores():
    noisy = TOWERS | {"model": {"type": "python", "factory": "tests.model_stores.support:Noisy"}, "stop.rounds": 1}
    scores = set()
    for seed in (1, 2):
        torch.manual_seed(seed)
        scores.add(simulate(noisy, 2).history["test_rmse"].item())
    assert len(scores) == 1


def test_a_model_without_tables_can_be_sharded():
    options = {"model": {"type": "python", "factory": "tests.tiny:normalized"}, "train.batch_size": "full"}
    dense, sharded = (fedloom.simulate(tiny.experiment(options | {"server.shards": shards})) for shards in (None, 4))
    torch.testing.assert_close(sharded.weights, dense.weights, rtol=0, atol=1e-5)
    assert sharded.history["bytes_vs_dense"].tolist() == [1, 1, 1]


def test_the_metrics_by_hand():
    options = experiment(GROUPS | {"server.shards": 2, "strategy.fraction_of_clients_per_round": 1, "stop.rounds": 1})
    result, train = fedloom.simulate(options), tiny.start(options).shards.train
    named = np.concatenate([np.unique(x) for x in np.split(train.x, train.offsets[1:-1])])
    head, upper = 6 * 5 + 5 + 5 + 1, (named >= 31).sum()
    down = 4 * (USERS * head + len(named) * (1 + 3))
    up = down + 2 * 8 * 2 * len(named)
    expected = {
        "bytes_down": down,
        "bytes_up": up,
        "bytes_vs_dense": (down + up) / (2 * USERS * 4 * (head + VOCABULARY * (1 + 3))),
        "rows_touched": 2 * len(set(named)),
        "shard_balance": len(named) / 2 / max(upper, len(named) - upper),
        "ftrl_zero_share": float((result.weights["wide.weight"] == 0).double().mean()),
    }
    assert result.history.iloc[-1][list(expected)].to_dict() == pytest.approx(expected)
    assert 1 - len(set(named)) / VOCABULARY < expected["ftrl_zero_share"] < 1


def test_a_sharded_metric_can_be_the_target():
    target = {"stop.target": {"metric": "rows_touched", "value": 1}}
    assert len(simulate(target).history) == 1


@pytest.mark.parametrize("overrides", [GROUPS, TOWERS | {"server.optimizer": "adam"}], ids=["groups", "towers"])
@pytest.mark.parametrize("shards", [None, 3])
def test_a_resumed_run_ends_in_the_same_bits(overrides, shards, tmp_path):
    options = experiment(overrides | {"server.shards": shards, "strategy.deadline_ms": 10})
    whole, resumed = fedloom.simulate(options), tiny.resumed(options, 2, tmp_path)
    assert resumed.weights_sha256 == whole.weights_sha256
    pd.testing.assert_frame_equal(resumed.history, whole.history[2:].reset_index(drop=True))


@pytest.mark.parametrize("file", ["shards.json", "shard-1-0.safetensors"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_serves(file, tmp_path):
    options, store = experiment(GROUPS | {"server.shards": 2}), Store(str(tmp_path))
    run, checkpoints = tiny.start(options, folder=store), Checkpoints(store)
    for _ in range(2):
        tiny.run_rounds(run)
        checkpoints.save(run)
    folder = checkpoints.latest().folder
    folder.write(file, folder.read(file)[::-1])
    with pytest.raises(InputError, match=f"000000002/{file} is missing or damaged. Remove that folder"):
        tiny.start(options, folder=store, saved=checkpoints.latest())

    store.remove("checkpoints/000000002")
    resumed = tiny.finish(tiny.start(options, folder=store, saved=checkpoints.latest()))
    assert resumed.weights_sha256 == fedloom.simulate(options).weights_sha256


def test_the_export_goes_piece_by_piece_and_has_the_state_dicts_hash(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "NUMBERS_AT_ONCE", 20)
    options = experiment(TOWERS | {"server.shards": 3})
    run = tiny.start(options)
    while not run.ending:
        tiny.run_rounds(run)
    sha256 = run.export(tmp_path / "weights.safetensors")
    assert sha256 == weights_sha256(safetensors.torch.load_file(tmp_path / "weights.safetensors"))
    assert sha256 == fedloom.simulate(options).weights_sha256


def test_a_step_that_overflows_ends_the_run():
    result = simulate({"server.optimizer.learning_rate": 1e300})
    assert (result.status, len(result.history)) == ("diverged", 1)
