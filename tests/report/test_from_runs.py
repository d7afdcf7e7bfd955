"""Tables from the runs of a real sweep, by `fedloom sweep` and `fedloom report`."""

import io
import json

import pandas as pd
import pytest
from typer.testing import CliRunner

import fedloom
from fedloom.cli import app
from fedloom.core.errors import InputError
from fedloom.flows.sweep import sweep
from fedloom.runtime.mlflow.sweeps import TrackedSweep
from fedloom.sweeps.options import Sweep
from fedloom.sweeps.plan import plan_of
from tests.running import write_options
from tests.tiny import experiment

STUDY = {
    "name": "by column",
    "base": experiment({"data.validation_split": 0.25}).model_dump(mode="json"),
    "variants": {"once": {}, "thrice": {"train.epochs": 3}},
    "grid": {"data.seed": [1, 2]},
}


@pytest.fixture(scope="module")
def first(runtime):
    return sweep(Sweep(**STUDY))


@pytest.fixture(autouse=True)
def _no_plots(first, monkeypatch):
    """Drawing is most of a report's time, and the first sweep has done it."""
    monkeypatch.setattr("fedloom.report.plots.sweep.encode", lambda figure, format: b"")


def report(folder, *assignments):
    sets = [f"--set={assignment}" for assignment in assignments]
    CliRunner().invoke(app, ["report", STUDY["name"], *sets, "--out", str(folder)], catch_exceptions=False)
    return pd.read_csv(folder / "paper_table.csv", index_col="method")


def test_the_command_makes_another_table_from_the_same_runs(tmp_path):
    metrics = "report.metrics=[test_loss, round_to_target]"
    table = report(tmp_path, metrics, "report.last=2", "target={metric: round, value: 2}")
    alone = fedloom.simulate(plan_of(Sweep(**STUDY)).settings[3].experiment).history
    assert table.loc["thrice", "test_loss[seed=2]"] == pytest.approx(alone["test_loss"][-2:].mean())
    assert table.loc["thrice", "round_to_target[seed=2]"] == 2


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("report.metrics=test_los", "report.metrics: no run .* Did you mean 'test_loss'"),
        ("report.columns=alpha", "the grid has no 'alpha'"),
        ("target={metric: test_los, value: 1}", "target.metric: .* Did you mean 'test_loss'"),
        ("seeds=3", "only `report` and `target`"),
    ],
)
def test_the_command_refuses_what_the_runs_cannot_give(tmp_path, assignment, message):
    with pytest.raises(InputError, match=message):
        report(tmp_path, assignment)
    assert list(tmp_path.iterdir()) == []


def test_a_metric_that_no_setting_logs_is_refused_before_any_cell_runs(runtime, mlflow, tmp_path):
    options = STUDY | {"name": "no privacy", "report": {"metrics": "epsilon"}}
    with pytest.raises(InputError, match="no run of this sweep logs 'epsilon'"):
        sweep(Sweep(**options))
    assert mlflow.search_runs([mlflow.get_experiment_by_name("no privacy").experiment_id]) == []
    assert "logs 'epsilon'" in str(CliRunner().invoke(app, ["check", str(write_options(tmp_path, options))]).exception)


def test_changing_the_report_reruns_no_cell_and_the_command_remembers_it(first, tmp_path):
    second = sweep(Sweep(**STUDY, report={"metrics": "train_loss", "spread": "std"}))
    assert second.runs == first.runs
    assert "train_loss_std[seed=1]" in report(tmp_path)
    assert second.files["table.csv"] == first.files["table.csv"]


def test_a_record_of_format_1_is_ranked_by_data_and_can_be_given_columns(first, runtime, tmp_path):
    tracked = TrackedSweep(runtime.tracking_uri, STUDY["name"])
    rows = [row.model_dump(include={"name", "variant", "baselines", "cells"}) for row in tracked.record().rows]
    released = {"format": 1, "name": STUDY["name"], "target": None, "stops_at_target": False, "rows": rows}
    tracked.attach({"sweep.json": json.dumps(released | {"fresh_seeds": {}}).encode()})

    report(tmp_path, "report.columns=data.seed")
    for name in ("table.csv", "paper_table.csv"):
        assert (tmp_path / name).read_bytes() == first.files[name]
    assert pd.read_csv(io.BytesIO(first.files["table.csv"]))["best"].sum() == 2
