"""Commands whose home is on a small disk that fills up."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.running import write_options

pytestmark = pytest.mark.system

# The disk is seen only by this script, and goes with it.
ON_A_SMALL_DISK = """
mount -t tmpfs -o size=40m tmpfs disk || exit
export FEDLOOM_HOME=$PWD/disk/home PREFECT_HOME=$PWD/disk/home/prefect
exec "$@"
"""
FILLING = """
import contextlib, sqlite3, fedloom

class Filling(fedloom.Strategy):
    schedule = fedloom.InRounds(1.0)

    def on_round_end(self, server):
        # Or Prefect's next writes might fit in the room that its log of changes already has.
        with contextlib.suppress(sqlite3.Error):
            database = sqlite3.connect("file:disk/home/prefect/prefect.db?mode=rw", uri=True, timeout=30)
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            database.close()
        with contextlib.suppress(OSError), open("disk/filler", "ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        server.step(server.aggregate())
"""


def on_a_small_disk(folder, *arguments, **variables):
    (folder / "disk").mkdir()
    (folder / "filling.py").write_text(FILLING)
    script = ["unshare", "--map-root-user", "--mount", "sh", "-c", ON_A_SMALL_DISK, "sh"]
    command = [*script, sys.executable, "-P", "-m", "fedloom", *arguments, "--workers", "1"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | variables
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1, done.stderr
    return done.stderr.splitlines()


@pytest.fixture
def options():
    if subprocess.run(["sh", "-c", "unshare --map-root-user --mount true"], capture_output=True).returncode:
        pytest.skip("this system does not let a user mount a disk")
    return tiny.experiment().model_dump(mode="json") | {"strategy": {"type": "python", "factory": "filling:Filling"}}


def assert_is_one_message(lines, folder):
    assert len(lines) <= 8, "\n".join(lines)
    assert lines[-1].startswith(f"Error: The disk that holds {folder}/disk/home")
    assert not [line for line in lines[:-1] if "is full" in line or "Error" in line]


def test_a_sweep_stops_at_the_first_cell_that_finds_no_room(tmp_path, options):
    options.pop("seed")
    write_options(tmp_path, {"name": "full", "base": options, "seeds": [0, 1, 2, 3, 4, 5]})
    assert_is_one_message(on_a_small_disk(tmp_path, "sweep", "options.yaml", "--store", "store"), tmp_path)


def test_a_run_that_has_only_prefects_database_there(tmp_path, options, mlflow):
    write_options(tmp_path, options)
    lines = on_a_small_disk(
        tmp_path, "run", "options.yaml", "--store", "store", MLFLOW_TRACKING_URI=mlflow.tracking_uri
    )
    assert_is_one_message(lines, tmp_path)
