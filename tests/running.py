"""Real servers for tests, and the command line against them."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import fedloom.runtime.dask.unix_sockets  # noqa: F401  # So that a bare Dask client reaches a local cluster.
from fedloom.options.files import to_yaml
from fedloom.runtime.dask.local_cluster import local_cluster
from fedloom.runtime.prefect.server import prefect_server


def wait_for(condition, timeout_s=120):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def logged_history(mlflow, run_id):
    """A run's metrics in MLflow, system/ aside, with a row for each step. A step logged twice is an error."""
    import pandas as pd

    names = [name for name in mlflow.get_run(run_id).data.metrics if not name.startswith("system/")]
    points = [(point.step, name, point.value) for name in names for point in mlflow.get_metric_history(run_id, name)]
    table = pd.DataFrame(points, columns=["step", "name", "value"]).pivot(index="step", columns="name", values="value")
    return table.rename_axis(columns=None).reset_index(drop=True)


def write_options(folder, options, name="options.yaml"):
    file = Path(folder, name)
    file.write_text(to_yaml(options if isinstance(options, dict) else options.model_dump(mode="json")))
    return file


@dataclass(frozen=True)
class Cli:
    """`fedloom` as a process of its own."""

    env: dict

    def start(self, *arguments, **popen):
        env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent), **self.env}
        command = [sys.executable, "-P", "-m", "fedloom", *map(str, arguments)]
        return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **popen)

    def __call__(self, *arguments, **popen):
        with self.start(*arguments, **popen) as process:
            try:
                stdout, stderr = process.communicate(timeout=300)
            finally:
                process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def json(self, *arguments, **popen):
        done = self(*arguments, "--json", **popen)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


def _executor(workers):
    from distributed import Client

    from fedloom.runtime.dask.executor import DaskExecutor

    with local_cluster(workers) as cluster, Client(cluster.wait_until_ready(), set_as_default=False) as client:
        yield DaskExecutor(client)


@pytest.fixture(scope="session")
def one_worker(fedloom_home):
    yield from _executor(1)


@pytest.fixture(scope="session")
def two_workers(fedloom_home):
    yield from _executor(2)


@pytest.fixture(scope="session")
def prefect_url(fedloom_home):
    with prefect_server() as prefect:
        yield prefect.wait_until_ready()


@pytest.fixture(scope="session")
def cli(prefect_url, two_workers):
    """Against the session's Prefect server and Dask cluster, and the MLflow database of its home."""
    return Cli({"PREFECT_API_URL": prefect_url, "DASK_SCHEDULER_ADDRESS": two_workers.client.scheduler.address})


@pytest.fixture(scope="session")
def runtime(prefect_url, two_workers):
    """For flows that are called in this process, which costs far less than a command."""
    from fedloom.runtime.runtime import open_runtime

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_API_URL", prefect_url)
        patch.setenv("DASK_SCHEDULER_ADDRESS", two_workers.client.scheduler.address)
        with open_runtime() as runtime:
            patch.undo()
            yield runtime


@pytest.fixture(scope="session")
def mlflow(fedloom_home):
    from fedloom.runtime.mlflow.client import open_tracking

    return open_tracking(f"sqlite:///{fedloom_home / 'mlflow.db'}")
