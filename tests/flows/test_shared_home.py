"""The servers of a login node, on a home that a job on another machine uses too."""

import contextlib
import sqlite3
import threading

import pytest
import requests

from fedloom.runtime.mlflow.server import mlflow_server
from fedloom.runtime.prefect.server import prefect_server
from fedloom.storage import turns
from tests.running import wait_for
from tests.storage.test_turns import HOLD, process

pytestmark = pytest.mark.system


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLOOM_HOME", str(tmp_path))
    return tmp_path


def test_mlflows_server_has_the_database_only_while_it_answers(mlflow, fedloom_home, home):
    with contextlib.closing(sqlite3.connect(fedloom_home / "mlflow.db")) as connection:
        connection.execute("VACUUM INTO ?", [str(home / "mlflow.db")])
    with mlflow_server(0) as server:
        url = f"{server.wait_until_ready()}/api/2.0/mlflow/experiments/get?experiment_id=0"
        assert requests.get(url, timeout=120).ok
        with process(HOLD, home / "mlflow.db") as job:
            ended = threading.Event()
            threading.Timer(1, lambda: (ended.set(), job.stdin.close())).start()
            assert requests.get(url, timeout=120).ok
            assert ended.is_set()


def test_prefects_server_keeps_its_database_until_it_has_ended(home):
    def holders():
        return {int(flag.pid) for flag in turns._flags(home / "prefect/prefect.db")}

    with prefect_server() as server:
        wait_for(lambda: server.process.pid in holders())
    assert not holders()
