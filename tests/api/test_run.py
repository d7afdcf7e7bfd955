"""Tracked runs from Python, with live objects."""

import asyncio
import gc
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import fedloom
from fedloom.api.progress import Display
from fedloom.cli import app
from fedloom.core import live
from tests import tiny

CELL = """
import torch, fedloom

class Net(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.second, self.first = torch.nn.Linear(5, spec.outputs), torch.nn.Linear(4, 5)

    def forward(self, x):
        return self.second(self.first(x).tanh())

class Slowing(fedloom.Strategy):
    schedule = fedloom.InRounds(1.0)

    def __init__(self):
        self.steps = 0

    def on_round_end(self, server):
        self.steps += 1
        server.step(server.aggregate() / self.steps)
"""


def options_from(file, text=CELL):
    """The options of a script whose classes no worker can import."""
    file.write_text(text)
    exec(compile(text, file, "exec"), names := {"__name__": "__main__"})
    return {
        "name": file.stem,
        "data": {"source": tiny.blobs(), "test_set": "matched"},
        "model": names["Net"],
        "client": "Ditto",
        "strategy": names["Slowing"](),
        "stop": {"rounds": 3},
    }


def forget_objects():
    """As in a new process."""
    live._kept.clear()
    live._known.clear()
    gc.collect()


def command(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False).stdout


def assert_same(weights, expected):
    assert list(weights) == list(expected)
    assert all(torch.equal(weights[name], expected[name]) for name in expected)


def test_a_run_with_objects_is_stopped_resumed_loaded_and_cleaned(servers, mlflow, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fedloom.cli.terminal.start_logs", lambda *_: None)
    monkeypatch.setenv("FEDLOOM_STORE", str(tmp_path / "store"))
    options = options_from(script := tmp_path / "objects.py")
    expected = fedloom.simulate(options)

    def interrupt(display, run):
        if run.state.round == 2:
            raise KeyboardInterrupt

    async def in_an_event_loop():
        fedloom.run(options)

    with monkeypatch.context() as patch:
        patch.setattr(Display, "advanced", interrupt)
        with pytest.raises(KeyboardInterrupt, match="resume='"):
            asyncio.run(in_an_event_loop())
    (run_id, status), *others = fedloom.list_runs("objects")[["run_id", "status"]].to_numpy()
    assert (status, others) == ("interrupted", [])
    assert "1 run unfinished" in command("clean", "--yes", "--personal")

    forget_objects()
    with pytest.raises(fedloom.InputError, match=rf"objects \(Data, Net, Slowing\).*resume='{run_id}'"):
        command("resume", run_id[:8])
    edited = CELL.replace("tanh()", "tanh() + 0")
    with pytest.raises(fedloom.InputError, match="model is another object, or has been edited"):
        fedloom.run(options_from(tmp_path / "edited.py", edited) | {"name": "objects"}, resume=run_id)
    with pytest.raises(fedloom.InputError, match="seed was 0"):
        fedloom.run(options | {"seed": 1}, resume=run_id)

    with ThreadPoolExecutor() as thread:
        result = thread.submit(fedloom.run, options_from(script), resume=run_id[:8]).result()
    assert "from round 1" in capsys.readouterr().err
    for each in result, fedloom.load_result(run_id[:8]):
        assert (each.run_id, each.status, each.weights_sha256) == (run_id, "finished", expected.weights_sha256)
        assert_same(each.weights, expected.weights)
        assert_same(each.personal_weights(4), expected.personal_weights(4))
        for table in "history", "uploads", "clients":
            pd.testing.assert_frame_equal(
                *(getattr(x, table) for x in (each, expected)), check_dtype=False, rtol=0, atol=0
            )
    assert not torch.equal(result.personal_weights(4)["first.bias"], result.weights["first.bias"])
    assert "personal_test_accuracy" in result._repr_html_()
    source = Path(mlflow.download_artifacts(run_id, "code.py", str(tmp_path))).read_text()
    assert all(definition.strip() in source for definition in CELL.split("\nclass")[1:])
    assert [(run["run_id"], run["rounds"]) for run in json.loads(command("runs", run_id[:8], "--json"))] == [
        (run_id, 3)
    ]
    assert f"{expected.history['test_accuracy'].iloc[-1]:.2%}" in command("runs", "objects")

    forget_objects()
    with pytest.raises(fedloom.InputError, match=r"Net was given as a Python object.*objects=options"):
        fedloom.load_model(run_id)
    again = options_from(tmp_path / "edited.py", edited)
    with pytest.raises(fedloom.InputError, match=r"another version of Net.*edited_code=True"):
        fedloom.load_model(run_id, objects=again)
    assert_same(fedloom.load_model(run_id, objects=again["model"], edited_code=True).state_dict(), expected.weights)

    command("clean", "--yes")
    assert not (tmp_path / "store/runs" / run_id / "checkpoints").exists()
    loaded = fedloom.load_model(run_id, client=4, objects=options_from(script))
    assert_same(loaded.state_dict(), expected.personal_weights(4))
    assert_same(fedloom.load_result(run_id).personal_weights(4), expected.personal_weights(4))

    for stop in {"rounds": 2}, {"rounds": 3, "target": {"metric": "test_accuracy", "value": 0.01}}:
        with pytest.raises(fedloom.InputError, match="has results up to round 3, but can only go on from round 0"):
            fedloom.run(options_from(script) | {"stop": stop}, resume=run_id)
    assert fedloom.load_result(run_id).weights_sha256 == expected.weights_sha256


def test_only_an_edited_class_is_a_new_cell(servers, tmp_path, capsys):
    def sweep(text):
        forget_objects()
        base = options_from(tmp_path / "cells.py", text) | {"stop": {"rounds": 1}}
        return fedloom.run_sweep({"name": "edited-cells", "base": base}, progress=False).runs, base

    (first, base), (same, _) = sweep(CELL), sweep(f"# A comment.\n{CELL}")
    edited, _ = sweep(CELL.replace("tanh", "relu"))
    assert first["run_id"].tolist() == same["run_id"].tolist() != edited["run_id"].tolist()
    assert first["weights_sha256"].tolist() == [fedloom.simulate(base).weights_sha256]
    assert "1 cell" not in capsys.readouterr().err


def test_a_search_without_progress_prints_no_trial(servers, capsys):
    base = tiny.experiment({"data.validation_split": 0.3, "stop.rounds": 1})
    tune = {"tune": {"train.optimizer.learning_rate": {"uniform": [0.1, 0.2]}}, "tuning": {"trials": 2}}
    assert len(fedloom.run_sweep({"name": "quiet", "base": base} | tune, progress=False).trials) == 2
    assert "at round" not in capsys.readouterr().err


def test_a_partition_is_the_rows_that_a_run_trains_on():
    data = tiny.blobs()
    options = {"data": {"source": data, "partition": {"type": "dirichlet", "clients": 3}, "validation_split": 0}}
    rows, shards = fedloom.load_partition(options), tiny.start(fedloom.Experiment(**options)).shards
    for client, x in enumerate(np.split(shards.train.x, shards.train.offsets[1:-1])):
        assert sorted(x.tolist()) == sorted(data.train[0][rows[str(client)]].tolist())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fedloom.run(), "Give the options"),
        (lambda: fedloom.run(3), "not as int"),
        (lambda: fedloom.run({"grid": {}}), "Use fedloom.run_sweep"),
        (lambda: fedloom.run({}, workers=0), "at least 1"),
        (lambda: fedloom.run(resume="fffff"), "There is no run fffff"),
        (lambda: fedloom.run_sweep({"model": "mlp"}), "under `base:`.*use fedloom.run"),
        (lambda: fedloom.load_result("latest"), "not a run's id"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(fedloom.InputError, match=message):
        call()
