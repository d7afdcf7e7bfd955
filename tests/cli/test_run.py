"""`fedloom run` and `resume` as a user runs them."""

import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import fedloom
from fedloom.cli.init import EXAMPLES
from fedloom.runtime.mlflow.client import open_tracking
from tests import tiny
from tests.ports import free_port
from tests.running import Cli, logged_history, wait_for, write_options

# In the user's own file. It blocks in the round that GATE names, so that a test can stop a run exactly there.
OWN_CODE = """
import os, pathlib, time
import torch
import fedloom

class Gated(fedloom.Strategy):
    schedule = fedloom.InRounds(0.5)

    def on_round_end(self, server):
        if os.environ.get("GATE") == str(server.round):
            pathlib.Path(__file__).with_name("reached").touch()
            time.sleep(300)
        super().on_round_end(server)

def model(spec):
    return torch.nn.Sequential(torch.nn.Linear(60, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, spec.outputs))
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "models.py").write_text(OWN_CODE)
    options = {
        "data": {"source": {"type": "leaf_synthetic", "users": 6}},
        "model": {"type": "python", "factory": "models:model"},
        "strategy": {"type": "python", "factory": "models:Gated"},
        "train": {"cohort_size": 1},
        "stop": {"rounds": 8},
    }
    return write_options(tmp_path, options)


def held_at_gate(cli, file, *arguments):
    process = Cli(cli.env | {"GATE": "5"}).start("run", file, *arguments, start_new_session=True)
    wait_for(lambda: (file.parent / "reached").exists() or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()
    return process


@pytest.mark.system
def test_a_run_on_its_own_servers_survives_sigkill_with_the_same_bits_and_leaves_nothing(file, tmp_path):
    # As on many clusters, a proxy is set, and it cannot reach our servers.
    proxy = dict.fromkeys(["http_proxy", "https_proxy"], f"http://127.0.0.1:{free_port()}")
    cli = Cli({"FEDLOOM_HOME": str(tmp_path / "home"), "no_proxy": "", "NO_PROXY": "", **proxy})
    with held_at_gate(cli, file, "--workers", 1) as process:
        children = psutil.Process(process.pid).children(recursive=True)
        listening = [each.laddr.ip for child in children for each in child.net_connections() if each.status == "LISTEN"]
        process.kill()
    assert set(listening) == {"127.0.0.1"}
    wait_for(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))

    done = cli("resume", "--workers", 2, "--json", cwd="/")
    assert done.returncode == 0, done.stderr
    assert len(done.stderr.splitlines()) <= 4, done.stderr
    result, expected = json.loads(done.stdout), fedloom.simulate(file)
    assert list(result) == ["run_id", "status", "rounds", "sim_time_s", "metrics", "weights_sha256"]
    assert result["weights_sha256"] == expected.weights_sha256

    mlflow = open_tracking(f"sqlite:///{tmp_path}/home/mlflow.db")
    (run,) = mlflow.search_runs([mlflow.get_experiment_by_name("fedloom").experiment_id])
    assert list(logged_history(mlflow, run.info.run_id)["test_loss"]) == list(expected.history["test_loss"])
    assert recorded_tasks(tmp_path / "home", run.data.tags["prefect.flow_run_id"])[-1] == ("report", "COMPLETED")


def recorded_tasks(home, flow_run_id):
    query = "select name, state_type from task_run where flow_run_id = ? order by start_time"
    tasks = sqlite3.connect(home / "prefect" / "prefect.db").execute(query, [flow_run_id]).fetchall()
    assert {state for _, state in tasks} == {"COMPLETED"}
    return tasks


@pytest.mark.system
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_run_cleanly_and_says_how_to_continue(stop, cli, file, mlflow):
    with held_at_gate(cli, file, "--json") as process:
        os.killpg(process.pid, stop)
        stdout, stderr = process.communicate(timeout=60)
    result = json.loads(stdout)
    assert (process.returncode, result["status"]) == (128 + stop, "interrupted")
    assert stderr.splitlines()[-1].endswith(f"fedloom resume {result['run_id']}")
    assert "Traceback" not in stderr
    assert mlflow.get_run(result["run_id"]).info.status == "KILLED"


@pytest.mark.system
def test_the_summary_and_the_two_logs(cli, file, tmp_path):
    logs = "--log-level", "info", "--log-file", tmp_path / "driver.log"
    worker_logs = "--worker-log-level", "debug", "--worker-log-file", tmp_path / "workers.log"
    done = cli("run", file, "--set", "stop.rounds=3", *logs, *worker_logs)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Finished: it ran its 3 rounds.")
    assert "accuracy" in done.stdout
    assert len(done.stderr.splitlines()) <= 4, done.stderr
    driver, workers = (tmp_path / "driver.log").read_text(), (tmp_path / "workers.log").read_text()
    assert ("Trained clients" in workers, "Trained clients" in driver) == (True, False)
    assert ("Checkpoint at round 3" in workers, "Checkpoint at round 3" in driver) == (False, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.yaml"], "Cannot read missing.yaml"),
        (["run", EXAMPLES / "mnist.yaml", "--set", "train.epoch=2"], "Did you mean 'epochs'?"),
        (["run", EXAMPLES / "mnist.yaml", "--set", "train.epochs=0"], "train.epochs should be greater"),
        (["run", EXAMPLES / "mnist.yaml", "--set", "data.source.path=nowhere"], "data.source.path: there is no"),
        (["resume"], "has no run to continue"),
        (["resume", "abc"], "There is no run abc"),
        (["resume", "--set", "seed=1"], "only stop"),
    ],
)
@pytest.mark.system
def test_bad_input_is_exit_2_with_one_message_before_any_server_starts(arguments, message, tmp_path):
    done = Cli({"FEDLOOM_HOME": str(tmp_path / "home")})(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done.stderr
    assert message in done.stderr
    assert not (tmp_path / "home").exists()


@pytest.mark.system
def test_data_that_does_not_fit_is_exit_2_with_one_message(cli, file):
    done = cli("run", file, "--set", "data.partition={type: iid, clients: 5000}")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert "data.partition.clients" in done.stderr


@pytest.mark.parametrize(
    "arguments", [["run", EXAMPLES / "synthetic.yaml"], ["up", "--prefect-port=0", "--mlflow-port=0", "--dask-port=0"]]
)
@pytest.mark.system
def test_a_read_only_home_is_exit_2_with_one_message(arguments, tmp_path):
    (home := tmp_path / "home").mkdir(mode=0o555)
    # Root may write anywhere, unless it gives that up.
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command, env = [*as_user, sys.executable, "-m", "fedloom", *arguments], os.environ | {"FEDLOOM_HOME": str(home)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert (
        done.stderr.splitlines()[-1]
        == f"Error: Cannot write to {home}: Permission denied. Set FEDLOOM_HOME to another folder."
    )
    assert "Traceback" not in done.stderr


def test_an_error_in_the_users_model_is_exit_1_with_their_own_lines(cli, file, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch; from multiprocessing import parent_process as on_worker\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, spec): super().__init__(spec.input_shape[0], spec.outputs)\n"
        # On the driver, the checks before the run would meet the error first.
        "    def forward(self, x): return super().forward(x) * (1 / (not self.training) if on_worker() else 1)\n"
    )
    done = cli("run", file, "--set", f"model={{type: python, factory: '{tmp_path}/mine.py:Net'}}")
    assert done.returncode == 1
    assert re.search(
        r'(?s)mine.py", line 4.*1 / \(not self.training\).*ZeroDivisionError.*client \d+ in round 1', done.stderr
    )
    assert len(done.stderr.splitlines()) < 20, done.stderr


@pytest.mark.system
def test_a_sweep_shows_the_users_own_failing_line_once(cli, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "flows/own_code.py", tmp_path)
    (tmp_path / "fail").touch()
    options = tiny.experiment().model_dump(mode="json")
    options["train"]["loss"] = "own_code:loss"
    done = cli("sweep", write_options(tmp_path, {"base": options, "seeds": 2}))
    assert (done.returncode, done.stderr.count(f'File "{tmp_path / "own_code.py"}", line')) == (1, 1), done.stderr
    assert 'raise OSError("the licence server is down")' in done.stderr
    assert re.search(r"client.*round 1|round 1.*client", done.stderr, re.IGNORECASE), done.stderr
    assert len(done.stderr.splitlines()) < 50
