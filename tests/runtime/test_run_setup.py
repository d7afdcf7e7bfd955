"""What goes wrong around a run, in the flow."""

import dataclasses
import errno
import json
import math
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from distributed import KilledWorker

import fedloom
from fedloom.core.errors import DiskFull, InputError, RunError
from fedloom.engine.run import Run
from fedloom.flows.experiment import experiment as experiment_flow
from fedloom.runtime.dask import executor as dask_executor
from fedloom.storage import store
from fedloom.storage.lease import LeaseHeld
from fedloom.storage.records import find_run, latest_run, run_folder, run_lease
from tests.running import Cli, logged_history, write_options
from tests.tiny import experiment


def at_round(round, monkeypatch, act):
    train = Run.train

    def train_after_acting(run):
        if run.state.round + 1 == round:
            act()
        train(run)

    monkeypatch.setattr(Run, "train", train_after_acting)


def full_for_checkpoints(path, *arguments, publish=store._write_atomically):
    if "checkpoints" in path.parts:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    publish(path, *arguments)


def test_after_a_full_disk_one_process_at_a_time_can_resume(runtime, mlflow, monkeypatch, tmp_path):
    (trace := tmp_path / "trace.csv").write_text("device,delay_ms\n" + "".join(f"{k},{k}\n" for k in range(6)))
    options = experiment({"devices.delays": {"type": "trace", "path": str(trace)}})
    with monkeypatch.context() as patch:
        at_round(3, patch, lambda: patch.setattr(store, "_write_atomically", full_for_checkpoints))
        with pytest.raises(DiskFull, match=f"The disk that holds {runtime.store.url}"):
            experiment_flow(options)
    run_id = latest_run(runtime.store, or_ended=False).run_id
    assert "is full" in mlflow.get_run(run_id).data.tags["fedloom.reason"]

    with run_lease(runtime.store, run_id), pytest.raises(LeaseHeld, match=f"Run {run_id} is in use by process"):
        experiment_flow(options, run_id)

    trace.write_text(trace.read_text().replace("5,5", "5,5.0"))
    with pytest.raises(InputError, match=f"another version of {trace}.*--edited-code"):
        experiment_flow(options, run_id)
    summary = experiment_flow(options, run_id, edited_code=True)
    assert summary.weights_sha256 == fedloom.simulate(options).weights_sha256
    assert list(logged_history(mlflow, run_id)["round"]) == [1, 2, 3]


def test_a_resume_with_no_round_left_removes_the_checkpoints_that_a_kill_spared(runtime, monkeypatch):
    options = experiment({"stop.rounds": 4})
    with monkeypatch.context() as patch:
        patch.setattr("fedloom.flows.experiment._LONGEST_INTERVAL_S", 0)
        patch.setattr("fedloom.flows.experiment._MOST_SAVING", math.inf)
        patch.setattr(store.Store, "remove", lambda *_: None)
        first = experiment_flow(options)
    checkpoints = run_folder(runtime.store, first.run_id) / "checkpoints"
    assert list(map(int, checkpoints.names())) == [1, 2, 3, 4]
    assert experiment_flow(options, first.run_id).weights_sha256 == first.weights_sha256
    assert list(map(int, checkpoints.names())) == [3, 4]


def test_a_resume_refuses_a_limit_that_is_past_or_that_spends_more_privacy(runtime, caplog):
    def options(rounds, epsilon=None):
        privacy = {"type": "central", "clipping_radius": 1.0, "target_epsilon": 5.0}
        return experiment({"privacy": privacy, "stop.rounds": rounds, "stop.epsilon": epsilon})

    run_id = experiment_flow(options(2)).run_id
    record = find_run(runtime.store, run_id)
    with pytest.raises(InputError, match="is at round 2, and would end at once"):
        experiment_flow(options(1), run_id)
    with pytest.raises(InputError, match=r"would spend more than privacy.target_epsilon, 5\. Give stop.epsilon"):
        experiment_flow(options(3), run_id)
    assert find_run(runtime.store, run_id) == record

    dataclasses.replace(record, platform=record.platform | {"device": "cuda"}).write(runtime.store)
    assert 5 < experiment_flow(options(100, epsilon=7), run_id).metrics["epsilon"] <= 7
    assert "began with device cuda and goes on with cpu" in caplog.text


def test_a_task_that_kills_every_worker_is_tried_again_and_then_named(runtime, monkeypatch):
    attempts = []

    def kill():
        attempts.append(1)
        raise KilledWorker("train", SimpleNamespace(address="tcp://127.0.0.1:1"), allowed_failures=3)

    at_round(2, monkeypatch, kill)
    with pytest.raises(RunError, match="4 workers died on one task, perhaps for lack of memory"):
        experiment_flow(experiment())
    assert len(attempts) == 6


def test_a_worker_of_another_version_does_no_work(two_workers, monkeypatch):
    monkeypatch.setattr(dask_executor, "__version__", "99.0")
    with pytest.raises(RunError, match=rf"This is fedloom 99.0, but \S+ has joined with {fedloom.__version__}"):
        dask_executor.DaskExecutor(two_workers.client).submit(dict).result()


@pytest.mark.system
def test_two_first_starts_do_not_race(tmp_path, two_workers):
    cli = Cli({"FEDLOOM_HOME": str(tmp_path / "home"), "DASK_SCHEDULER_ADDRESS": two_workers.client.scheduler.address})
    file = write_options(tmp_path, experiment())
    with cli.start("run", file, "--json") as one, cli.start("run", file, "--json") as other:
        outputs = [process.communicate(timeout=600) for process in (one, other)]
    assert (one.returncode, other.returncode) == (0, 0), outputs
    results = [json.loads(stdout) for stdout, _ in outputs]
    assert len({result["run_id"] for result in results}) == 2
    assert {result["weights_sha256"] for result in results} == {fedloom.simulate(file).weights_sha256}


def test_a_resume_that_is_refused_for_an_edited_model_changes_nothing(runtime, mlflow, tmp_path):
    code = "from torch import nn\ndef model(spec): return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, spec.outputs))"
    (module := tmp_path / "net.py").write_text(code)
    model = {"model": {"type": "python", "factory": f"{module}:model"}}
    run_id = experiment_flow(experiment(model)).run_id

    def stored():
        files = (file for file in Path(run_folder(runtime.store, run_id).url).rglob("*") if file.is_file())
        contents = {file: file.read_bytes() for file in files if file.parent.name != "lease"}
        return contents, mlflow.get_run(run_id).to_dictionary()

    before = stored()
    module.write_text(code.replace("8", "16"))
    with pytest.raises(InputError):
        experiment_flow(experiment(model | {"stop.rounds": 5}), run_id, edited_code=True)
    assert stored() == before
