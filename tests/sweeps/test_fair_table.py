"""Whole sweeps, as a researcher runs them, and the tables that they end with."""

import pytest

from fedloom.data.options import DataOptions
from fedloom.data.preparation import prepare
from fedloom.flows.sweep import sweep
from fedloom.report.files import settings_frame
from fedloom.report.paper import PaperTable
from fedloom.sweeps.options import load_sweep
from tests.sweeps import own_work
from tests.sweeps.own_work import source

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("runtime")]

RATE = "train.optimizer.learning_rate"
OWN = own_work.__name__
NUMBERED = {"source": source(own_work.numbered), "validation_split": 0.25}
BRIEF = {"strategy": {"fraction_of_clients_per_round": 1}, "stop": {"rounds": 3}}


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr("fedloom.report.plots.sweep.encode", lambda figure, format: b"")


def swept(name, data, base=None, **options):
    return sweep(load_sweep({"name": name, "base": {"data": data, **BRIEF, **(base or {})}, **options}))


def table_of(outcome):
    return settings_frame(outcome.report).set_index("setting")


@pytest.mark.parametrize("validation_split", [0, 0.25])
def test_the_test_labels_change_no_weight_winner_best_setting_or_baseline(validation_split):
    variants = {"FedAvg": {"grid": {RATE: [1e-4, 0.3]}}, "FedPer": {"client": "FedPer", RATE: 0.3}}
    if validation_split:
        variants["tuned"] = {"tune": {RATE: {"choice": [1e-4, 0.3]}}}
    chosen, scores = [], []
    for shuffled in (False, True):
        data = {"source": source(own_work.two_views, shuffled=shuffled), "validation_split": validation_split}
        base = {"model": {"type": "mlp", "hidden": [8]}}
        outcome = swept(f"labels {validation_split} {shuffled}", data, base, variants=variants, baseline="FedAvg")
        table = table_of(outcome)
        weights = [run.weights_sha256 for run in outcome.runs]
        trials = outcome.trials.drop(columns="run_id").to_dict("records")
        chosen.append((weights, trials, table["best"].to_dict(), list(table.get("baseline", []))))
        scores.append(table.loc["FedPer", "personal_test_accuracy"])
    assert chosen[0] == chosen[1]
    assert scores[0] > scores[1] + 0.2
    assert table.query("best").index.tolist() == (["FedPer"] if validation_split else [])
    assert ("baseline" in table) == bool(validation_split)


def rows_of(mlflow, runtime, run_id, *splits):
    """The rows in these splits of a run on `numbered`, by the options that MLflow has of it."""
    params = mlflow.get_run(run_id).data.params
    seed = int(params["seed"] if params["data.seed"] == "null" else params["data.seed"])
    shards = prepare(DataOptions.model_validate(NUMBERED), seed, runtime.store)
    return {row for split in splits for row in getattr(shards, split).x[:, -1].tolist()}


def test_no_trial_trains_or_validates_on_a_row_that_a_seed_tests_on(mlflow, runtime):
    variants = {"tuned": {"tune": {RATE: {"choice": [0.01, 0.3]}}}, "plain": {}}
    outcome = swept("drawn and tuned", NUMBERED, variants=variants, seeds=2)
    seen = set().union(*(rows_of(mlflow, runtime, each, "train", "validation") for each in outcome.trials["run_id"]))
    tested = set().union(*(rows_of(mlflow, runtime, run.run_id, "test") for run in outcome.runs))
    assert (len(seen), len(tested), len(seen & tested)) == (96, 24, 0)
    assert len({run.weights_sha256 for run in outcome.runs}) == 4
    assert table_of(outcome)["best"].sum() == 1
    assert "All seeds share the split" in outcome.files["paper_table.tex"].decode()


def test_a_grid_whose_seeds_validate_on_each_others_test_rows_has_no_best():
    outcome = swept("drawn", NUMBERED, grid={RATE: [0.01, 0.3]}, seeds=2)
    assert not table_of(outcome)["best"].any()
    assert "set data.seed" in outcome.files["report.html"].decode()


def test_a_dice_of_ones_own_leads_the_tuning_and_the_table():
    data = {"source": source(own_work.masks), "validation_split": 0.25}
    base = {"train": {"loss": f"{OWN}:dice_loss"}, "evaluation": {"metrics": [f"{OWN}:dice"]}}
    outcome = swept("dice", data, base, tune={RATE: {"choice": [1e-4, 30]}}, report={"metrics": "test_dice"})
    assert outcome.trials.query("winner")[["metric", RATE]].to_numpy().tolist() == [["validation_dice", 30]]
    assert table_of(outcome).loc["base", "test_dice"] > 0.9


def test_fedper_is_compared_with_fedavg_by_the_models_that_their_clients_use():
    data = {"source": source(own_work.two_views), "validation_split": 0.25}
    base = {"model": {"type": "mlp", "hidden": [8]}, "evaluation": {"metrics": ["macro_f1"]}}
    outcome = swept(
        "personal F1",
        data,
        base,
        variants={"FedAvg": {}, "FedPer": {"client": "FedPer"}},
        tune={RATE: {"choice": [0.5]}},
        tuning={"metric": "personal_validation_macro_f1"},
        report={"metrics": "test_macro_f1"},
        target={"metric": "test_macro_f1", "value": 0.8},
    )
    assert outcome.trials["metric"].tolist() == ["validation_macro_f1", "personal_validation_macro_f1"]
    paper = PaperTable(outcome.report)
    assert paper.text().bold == {(1, 1)}
    shown = paper.frame()["test_macro_f1"].tolist()
    fedavg, fedper = (run.metrics for run in outcome.runs)
    assert shown == pytest.approx([fedavg["test_macro_f1"], fedper["personal_test_macro_f1"]])
    assert table_of(outcome)["reached_target"].tolist() == [0, 1]


def test_ones_own_strategy_gets_fedavgs_clients_and_the_table_shows_who_does_not():
    variants = {
        "FedAvg": {},
        "mine": {"strategy": {"type": "python", "factory": f"{OWN}:Empty"}},
        "FedBuff": {"strategy": {"type": "FedBuff", "concurrency": 4, "buffer_size": 2}},
        "own loop": {"client": {"type": "python", "factory": f"{OWN}:OwnOptimizer"}},
    }
    base = {"train": {"proximal_mu": 0.1}}
    outcome = swept("inherited", {"source": source(own_work.two_views)}, base, variants=variants)
    assert outcome.runs[0].weights_sha256 == outcome.runs[1].weights_sha256
    assert table_of(outcome)["clients_per_round"].tolist() == [4, 4, 2, 4]
    caption = " ".join(PaperTable(outcome.report).text().notes)
    assert "Clients a round: 2.0 for FedBuff; 4.0 for FedAvg, mine, own loop." in caption
    assert "strategy.fraction_of_clients_per_round does not apply to FedBuff." in caption
    assert "train.proximal_mu does not apply to own loop." in caption
