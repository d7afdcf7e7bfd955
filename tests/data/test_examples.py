"""Each data type's example learns on real files. The long ones run on slices here, and whole in the benchmark."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import fedloom
from fedloom.data.preparation import prepare
from fedloom.storage.store import Store
from tests.data.helpers import write

pytestmark = pytest.mark.system

# By its path, since a dependency installs a package named benchmarks.
BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/data_sources.py"))
baseline, example = BENCHMARK["baseline"], BENCHMARK["example"]


def run(name, data, overrides, metric="test_accuracy"):
    """The example's last score, and the baseline's."""
    options = example(name, data, overrides)
    score = fedloom.simulate(options).history[metric].iloc[-1]
    return score, baseline(prepare(options.data, options.seed, Store.at()))


@pytest.mark.parametrize("name", ["titanic", "heart-disease"])
def test_tables(real_data, name):
    assert run(name, real_data, {})[0] >= 0.75


def test_leaf_synthetic(real_data):
    accuracy, commonest = run("leaf-synthetic", real_data, {})
    assert accuracy >= commonest + 0.15


def test_femnist(real_data, tmp_path):
    for file in (real_data / "leaf_femnist").glob("*/all_data_1*"):
        write(tmp_path / "leaf_femnist" / file.parent.name / file.name, file.read_bytes())
    accuracy, commonest = run("femnist", tmp_path, {"strategy.fraction_of_clients_per_round": 0.2, "stop.rounds": 150})
    assert accuracy >= commonest + 0.15


def test_flowers(real_data):
    """One seed's 30 test images say little, so the benchmark takes the mean of five. This checks the fit."""
    assert run("flowers", real_data, {}, "train_loss")[0] < 0.75 * np.log(5)


def test_shakespeare(real_data, tmp_path):
    write(tmp_path / "shakespeare/a.txt", (real_data / "shakespeare/tinyshakespeare.txt").read_text()[:9000])
    sliced = {"data.test_split": 0.3, "strategy.fraction_of_clients_per_round": 1.0, "stop.rounds": 2}
    accuracy, commonest = run("shakespeare", tmp_path, sliced)
    assert accuracy >= commonest + 0.03


def test_wikitext(real_data, tmp_path):
    for name, end in ("wiki.valid.tokens", 60_000), ("wiki.test.tokens", 10_000):
        write(tmp_path / "wikitext2" / name, (real_data / "wikitext2" / name).read_bytes()[:end].rpartition(b" ")[0])
    sliced = {"data.source.tokenizer": "characters", "stop.rounds": 2}
    perplexity, unigram = run("wikitext", tmp_path, sliced, "test_perplexity")
    assert perplexity < 0.8 * unigram
