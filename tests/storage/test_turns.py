"""Machines that share a SQLite database. A machine is a process under a host name of its own."""

import contextlib
import sqlite3
import subprocess
import sys
import threading
import time

import psutil
import pytest

from fedloom.core.errors import RunError
from fedloom.runtime.mlflow.runs import list_runs
from fedloom.runtime.prefect.database import prefect_folder
from fedloom.storage import turns
from fedloom.storage.turns import InUse, turn_at

ELSEWHERE = """
import contextlib, pathlib, socket, sqlite3, sys, time
from fedloom.storage import turns
database = pathlib.Path(sys.argv[1])
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
turns._HEARTBEAT_S = 0.05
"""
HOLD = """
with turns.turn_at(database, 60, on_loss=lambda: print("lost", flush=True)):
    print("ready", flush=True)
    sys.stdin.read()
"""
# Without locks, as on a disk whose locks hold only within a machine.
COUNT = """
connection = sqlite3.connect(f"{database.as_uri()}?nolock=1", uri=True)
print("ready", flush=True)
sys.stdin.read()
for _ in range(40):
    with turns.turn_at(database, 60), connection:
        [(count,)] = connection.execute("SELECT count FROM counter").fetchall()
        time.sleep(0.002)
        connection.execute("UPDATE counter SET count = ?", [count + 1])
"""


@contextlib.contextmanager
def process(program, database, host="node7"):
    command = [sys.executable, "-c", ELSEWHERE + program, str(database), host]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as started:
        assert started.stdout.readline() == "ready\n"
        yield started


@pytest.fixture
def database(tmp_path):
    return tmp_path / "runs.db"


def test_machines_without_locks_lose_no_write(database):
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.execute("CREATE TABLE counter AS SELECT 0 AS count")
        with contextlib.ExitStack() as stack:
            jobs = [stack.enter_context(process(COUNT, database, f"node{number}")) for number in range(4)]
            for job in jobs:
                job.stdin.close()
        assert [job.returncode for job in jobs] == [0] * 4
        assert connection.execute("SELECT count FROM counter").fetchall() == [(160,)]
    assert list(database.parent.iterdir()) == [database]


def test_another_machine_is_waited_for_and_named(database):
    with process(HOLD, database) as holder:
        with pytest.raises(InUse, match=f"in use by process {holder.pid} on node7"), turn_at(database, 0):
            pass
        ended = threading.Event()
        threading.Timer(0.2, lambda: (ended.set(), holder.stdin.close())).start()
        with turn_at(database, 60):
            assert ended.is_set()


def test_the_processes_of_one_machine_share_a_turn_and_clear_up_after_the_dead(database):
    with process(HOLD, database, host="") as holder, turn_at(database, 0):
        assert len(list(database.parent.iterdir())) == 2
        holder.kill()
        holder.wait()
    assert not list(database.parent.iterdir())


def test_a_silent_machine_loses_its_turn_and_learns_so(database, monkeypatch):
    monkeypatch.setattr(turns, "_DEAD_AFTER_S", 0.3)
    with process(HOLD, database) as holder:
        psutil.Process(holder.pid).suspend()
        try:
            began = time.monotonic()
            with turn_at(database, 60):
                assert time.monotonic() - began > 0.3
        finally:
            psutil.Process(holder.pid).resume()
        assert holder.stdout.readline() == "lost\n"


def test_a_reader_of_mlflow_takes_turns_too_and_keeps_none(mlflow, fedloom_home, tmp_path, monkeypatch):
    with contextlib.closing(sqlite3.connect(fedloom_home / "mlflow.db")) as connection:
        connection.execute("VACUUM INTO ?", [str(tmp_path / "mlflow.db")])
    monkeypatch.setenv("FEDLOOM_HOME", str(tmp_path))
    monkeypatch.setenv("FEDLOOM_PATIENCE_S", "0")
    list_runs()
    with (
        process(HOLD, tmp_path / "mlflow.db"),
        pytest.raises(RunError, match=r"on node7, .* set MLFLOW_TRACKING_URI to a server, or FEDLOOM_HOME"),
    ):
        list_runs()


def test_prefect_gets_a_temporary_database_while_another_machine_has_the_homes(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FEDLOOM_HOME", str(tmp_path))
    with prefect_folder() as first, prefect_folder() as second:
        assert first == second == tmp_path / "prefect"
    with process(HOLD, first / "prefect.db"), prefect_folder() as temporary:
        assert temporary.is_dir()
        assert not temporary.is_relative_to(tmp_path)
    assert not temporary.exists()
    assert "on node7, so Prefect keeps no record" in caplog.text
