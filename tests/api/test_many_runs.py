"""One program that calls `fedloom.run` again and again, on the servers that it keeps."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.system

PROGRAM = """
import gc, json, os, pathlib, threading
import psutil, torch, fedloom
from tests import tiny

class Net(torch.nn.Linear):
    pass

def loss(outputs, targets):
    scale = float(os.environ.get("SCALE", 1)) * len(pathlib.Path.cwd().name)
    return scale * torch.nn.functional.cross_entropy(outputs, targets)

def call(folder, variable):
    os.environ.pop("SCALE", None)
    os.environ.update({"SCALE": variable} if variable else {})
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    options = {"data": {"source": tiny.blobs()}, "model": Net(4, 3), "train": {"loss": loss}, "stop": {"rounds": 2}}
    ran = fedloom.run(options, workers=1, progress=False).weights_sha256
    return {"ran": ran, "simulated": fedloom.simulate(options).weights_sha256}

def count():
    gc.collect()
    return {
        "modules": sum(type(each).__name__ == "Net" for each in gc.get_objects()),
        "clients": sum(type(each).__name__ == "SSLContext" for each in gc.get_objects()),
        "readers": sum("_read_replies" in thread.name for thread in threading.enumerate()),
    }

cases = [("a", "2"), (".", "3"), (".", None), ("other", None)]
print(json.dumps([call(*case) | count() for case in cases]))
"""


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    (folder / "program.py").write_text(PROGRAM)
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, "program.py"], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_each_call_has_the_environment_and_the_folder_that_simulate_has(calls):
    assert [call["ran"] for call in calls] == [call["simulated"] for call in calls]


def test_earlier_calls_leave_no_module_client_or_thread(calls):
    assert calls[-1]["modules"] <= calls[1]["modules"]
    assert calls[-1]["clients"] <= calls[1]["clients"]
    assert calls[-1]["readers"] <= 1
