import json
import sys

import pytest

from benchmarks.peers import running, tables
from benchmarks.peers.running import Bench, Timing, measure
from benchmarks.peers.workloads import STRATEGIES, WORKLOADS
from fedloom.options.loading import load_experiment


def timings(**round_s):
    return {name: Timing(seconds, 5.0, 0.9, 100.0) for name, seconds in round_s.items()}


def test_the_headline_is_the_fastest_framework_of_each_repeat_over_ours():
    repeats = [
        timings(fedloom=1, pfl=4, flower=9, plain=1),
        timings(fedloom=2, pfl=20, flower=6, plain=1),
        timings(fedloom=10, pfl=70, flower=90, plain=1),
    ]
    rows = tables.frameworks({"mlp": repeats}).splitlines()
    assert rows[-1] == "| mlp | **fastest peer** |  | **4.00 (3.00–7.00)** |  |  |  |"
    assert rows[3] == "| mlp | pfl | 20.000 | 7.00 (4.00–10.00) | 0.900 | 5.0 | 100 |"


def test_strategies_are_compared_by_clients_not_rounds():
    rows = tables.strategies([timings(FedAvg=0.2, FedAsync=0.02, FedBuff=0.125)]).splitlines()
    assert rows[2:] == ["| FedAvg | 100 | 1.00 |", "| FedAsync | 50 | 0.50 |", "| FedBuff | 80 | 0.80 |"]


@pytest.mark.parametrize("workload", [*WORKLOADS.values(), *STRATEGIES.values()])
def test_every_workload_is_valid_and_evaluates_only_at_its_end(workload, tmp_path):
    (tmp_path / "shakespeare").mkdir()
    (tmp_path / "shakespeare" / "play.txt").write_text("A:\nWords.")
    options = load_experiment(workload.experiment(tmp_path, tmp_path, 7))
    assert (options.evaluation.every, options.stop.rounds, options.train.trainer) == (7, 7, "auto")


def test_memory_counts_a_commands_children(monkeypatch, tmp_path):
    held, seen, tree_mib = tmp_path / "held", tmp_path / "seen", running._tree_mib

    def sample(pid):
        is_held, mib = held.exists(), tree_mib(pid)
        if is_held:
            seen.touch()
        return mib

    monkeypatch.setattr(running, "_SAMPLE_EVERY_S", 0.02)
    monkeypatch.setattr(running, "_tree_mib", sample)
    child = f"import os, time; held = b'x' * 2**26; open('{held}', 'w')"
    child += f"\nwhile not os.path.exists('{seen}'): time.sleep(0.01)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {json.dumps(child)}]); print('[1]')"
    result, peak_mib = measure([sys.executable, "-c", parent], {})
    assert result == [1]
    assert peak_mib > 64


def test_a_failed_run_ends_the_benchmark_with_its_error():
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        measure([sys.executable, "-c", "print(1); 1 / 0"], {})


def test_the_callers_servers_are_left_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///theirs.db")
    env = Bench(tmp_path, tmp_path, tmp_path).env
    assert "MLFLOW_TRACKING_URI" not in env
    assert env["FEDLOOM_HOME"] == str(tmp_path / "home")
