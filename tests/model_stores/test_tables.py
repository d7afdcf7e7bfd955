"""A user's own tables: how they start, and which cannot be sharded."""

import numpy as np
import pytest
import torch
from torch import nn

from fedloom.core.errors import InputError
from fedloom.data.preparation import prepare
from fedloom.model_stores.initializers import build_without_tables
from fedloom.storage.store import Store
from tests import tiny
from tests.model_stores.support import TOWERS, VOCABULARY, experiment, simulate

CHANGES = {
    "nothing": lambda model: None,
    "xavier": lambda model: nn.init.xavier_uniform_(model.table.weight),
    "scaled": lambda model: model.table.weight.data.uniform_(1, 2).mul_(10),
    "copied": lambda model: model.table.weight.data.copy_(torch.ones(model.table.weight.shape)),
    "assigned": lambda model: setattr(model.table.weight, "data", torch.ones(model.table.weight.shape)),
    "one row": lambda model: model.table.weight.data[-2].zero_(),
    "two rows": lambda model: model.table.weight.data[:2].zero_(),
    "truncated": lambda model: nn.init.trunc_normal_(model.table.weight),
    "pretrained": lambda model: setattr(model, "table", nn.Embedding.from_pretrained(torch.ones(99, 4), freeze=False)),
    "frozen": lambda model: model.table.requires_grad_(False),
    "tied": lambda model: setattr(model, "twin", model.table.weight),
    "max_norm": lambda model: setattr(model.table, "max_norm", 1.0),
}
LOOKUPS = {
    "plain": lambda table, x: table(x),
    "direct": lambda table, x: table.weight[x],
    "shifted": lambda table, x: table(x + 1),
}


class Summed(nn.Module):
    def __init__(self, spec, change="nothing", lookup="plain", rows=None, padding=None):
        super().__init__()
        self.table, self.lookup = nn.Embedding(rows or spec.vocabulary, 4, padding), lookup
        CHANGES[change](self)

    def forward(self, x):
        return LOOKUPS[self.lookup](self.table, x).sum((1, 2))[:, None]


def summed(tables=("table",), **args):
    model = {"type": "python", "factory": "tests.model_stores.test_tables:Summed", "args": args}
    return {"model": model, "server.tables": list(tables)}


def initial_rows(start, stop, **args):
    options = experiment(summed(**args))
    _, (initializer,) = build_without_tables(options, prepare(options.data, options.seed, Store.at()))
    rows = np.empty((stop - start, 4), np.float32)
    initializer.fill(rows, start)
    return rows


def test_any_range_of_rows_has_the_bits_of_the_whole_table():
    whole = initial_rows(0, 150_000, rows=150_000)
    assert np.array_equal(initial_rows(65_530, 140_001, rows=150_000), whole[65_530:140_001])
    assert (whole.mean(), whole.std()) == pytest.approx((0, 1), abs=0.01)
    assert len(np.unique(whole, axis=0)) == len(whole)


def test_the_models_own_initialization_is_followed():
    assert abs(initial_rows(0, 996, rows=996, change="xavier")).max() == pytest.approx((6 / 1000) ** 0.5, rel=0.01)
    scaled = initial_rows(0, 996, rows=996, change="scaled")
    assert (scaled.min(), scaled.max()) == pytest.approx((10, 20), abs=0.1)
    assert initial_rows(70_000, 70_003, rows=80_000, padding=70_001).any(1).tolist() == [True, False, True]
    assert initial_rows(96, 99, rows=99, padding=96, change="one row").any(1).tolist() == [False, False, True]


def test_checking_a_run_builds_no_table():
    original = nn.Embedding.__init__
    run = tiny.start(experiment(summed(rows=2**40) | {"server.shards": 2}))
    assert run.model_store.plan[0].cuts == (0, 2**39, 2**40)
    assert nn.Embedding.__init__ is original


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *[(summed(change=how), "cannot be made a range") for how in ("copied", "assigned", "two rows", "truncated")],
        (summed(change="pretrained"), "give them as model.init"),
        (summed(change="frozen"), "table is frozen"),
        (summed(change="tied"), "twin and table.weight are one tensor"),
        (summed(change="max_norm"), "uses max_norm"),
        (summed(lookup="direct"), "reads all of table.weight"),
        (summed(lookup="shifted"), "ids in table that its columns do not hold"),
        (summed([{"name": "table", "columns": [0]}]), "ids in table that its columns do not hold"),
        (summed([{"name": "table", "columns": [2]}]), "names column 2, but the inputs have 2"),
        (summed(["tabel"]), "no plain nn.Embedding called 'tabel'. Did you mean 'table'"),
        (summed(["table", "table"]), "names table twice"),
        (summed(rows=20), "table has 20 rows, but its columns hold ids up to 56"),
        ({"strategy.type": "FedBuff"}, "server.shards"),
    ],
)
def test_what_cannot_be_sharded_is_refused_before_training(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny.start(experiment(overrides | {"server.shards": 2}))


def test_tables_need_ids():
    with pytest.raises(InputError, match="inputs are numbers, not ids"):
        tiny.start(tiny.experiment(summed(rows=5)))


@pytest.mark.parametrize("shards", [None, 3])
def test_a_run_can_start_from_a_file(shards, tmp_path):
    run = tiny.start(experiment(TOWERS | {"server.shards": 2, "seed": 5}))
    tiny.run_rounds(run)
    run.export(tmp_path / "start.safetensors")
    saved = run.model_store.state_dict()

    still = {"model.init": str(tmp_path / "start.safetensors"), "train.optimizer.learning_rate": 0}
    weights = simulate(TOWERS | still, shards).weights
    assert all(torch.equal(weights[name], saved[name]) for name in saved if name != "seen")
    with pytest.raises(InputError, match="does not fit the model"):
        simulate(TOWERS | still, shards, vocabulary=VOCABULARY + 1)
    with pytest.raises(InputError, match="cannot read"):
        simulate(TOWERS | {"model.init": str(tmp_path / "none")}, shards)


def test_zeros_start_the_tables_at_zero_too():
    result = simulate(summed(change="copied") | {"model.init": "zeros", "train.optimizer.learning_rate": 0})
    assert not tiny.flat(result.weights).any()


@pytest.mark.parametrize("optimizer", ["lazy_adam", "ftrl"])
def test_a_lazy_optimizer_on_an_embedding_that_is_no_table_is_refused(optimizer):
    with pytest.raises(InputError, match=f"{optimizer} would step every row of table"):
        tiny.start(experiment(summed([]) | {"server.optimizer": optimizer}))
