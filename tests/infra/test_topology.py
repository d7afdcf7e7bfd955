import collections
import os
import re
import stat
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

import fedloom
from tests.infra import faults
from tests.infra.tls import is_greeted
from tests.infra.topology import START_S, Topology, missing_programs
from tests.running import wait_for, write_options

pytestmark = pytest.mark.system

OPTIONS = {
    "name": "deployed",
    "data": {"source": {"type": "leaf_synthetic", "users": 30}},
    "model": {"type": "mlp", "hidden": [16]},
    "train": {"cohort_size": 2},
    "strategy": {"type": "FedAvg", "fraction_of_clients_per_round": 0.2},
    "stop": {"rounds": 5},
}
# MinIO's own settings, and the temporary file in which Prefect's worker hands its environment to a flow run.
NOT_OURS = re.compile(r"/\.minio\.sys/|/prefect-workspace-attempt-\w+/workspace\.json$")


@pytest.fixture(scope="module")
def topology():
    if missing := missing_programs():
        pytest.skip(f"{' and '.join(missing)} not found")
    with Topology() as topology:
        yield topology


@pytest.fixture(scope="module")
def prefect(topology):
    env = topology["setup"].env
    login = tuple(env["PREFECT_API_AUTH_STRING"].split(":"))
    with httpx.Client(base_url=env["PREFECT_API_URL"], auth=login, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def deployed_run(topology, prefect):
    worker = topology.driver("prefect-worker").start()
    deployment = prefect.get("deployments/name/experiment/experiment").raise_for_status().json()
    started = prefect.post(f"deployments/{deployment['id']}/create_flow_run", json={"parameters": {"options": OPTIONS}})
    flow_run = started.raise_for_status().json()["id"]

    def final_state():
        time.sleep(0.5)
        assert worker.is_running, worker.tail()
        state = prefect.get(f"flow_runs/{flow_run}").json()["state_type"]
        return state not in ("SCHEDULED", "PENDING", "RUNNING") and state

    assert wait_for(final_state, START_S) == "COMPLETED", worker.tail()
    worker.wait_until_healthy()
    worker.kill()
    mlflow = topology.mlflow()
    (run,) = mlflow.search_runs([mlflow.get_experiment_by_name("deployed").experiment_id])
    return run


def refusal(topology, *flags):
    """What `fedloom run` says as it exits with 2, before MLflow has heard of the run."""
    driver = topology.driver("refused")
    file = write_options(driver.folder, OPTIONS | {"name": "refused"})
    command = [sys.executable, "-m", "fedloom", "run", file, *flags]
    done = subprocess.run(command, env=driver.env, cwd=driver.folder, capture_output=True, text=True, timeout=START_S)
    assert done.returncode == 2, done.stderr
    assert not topology.mlflow().get_experiment_by_name("refused")
    return done.stderr


def test_a_deployment_has_the_hash_and_the_metrics_of_a_laptop(topology, deployed_run):
    laptop = fedloom.simulate(OPTIONS)
    assert deployed_run.data.tags["weights.sha256"] == laptop.weights_sha256
    assert faults.tracked_metrics(topology.mlflow(), deployed_run.info.run_id) == faults.metrics_of(laptop.history)
    for worker in ("worker-1", "worker-2"):
        assert (topology[worker].folder / "cache/shards" / deployed_run.data.tags["data.sha256"]).is_dir()


def test_the_nightly_sweep_is_scheduled_behind_a_password(prefect):
    (schedule,) = prefect.get("deployments/name/sweep/nightly").json()["schedules"]
    assert (schedule["active"], schedule["schedule"]["cron"]) == (True, "0 2 * * *")
    assert prefect.get("deployments/name/sweep/nightly", auth=None).status_code == 401


def test_mlflow_and_dask_refuse_whoever_lacks_the_password_and_the_key(topology):
    env = topology["setup"].env
    experiments = f"{env['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/experiments/get?experiment_id=0"
    assert httpx.get(experiments, trust_env=False).status_code == 401
    scheduler = urlsplit(env["DASK_SCHEDULER_ADDRESS"])
    key = Path(env["DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT"])
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert is_greeted((scheduler.hostname, scheduler.port), key)
    assert not is_greeted((scheduler.hostname, scheduler.port), None)


def test_a_folder_that_the_workers_cannot_see_is_refused(topology):
    # On one machine, this is a path that leads each process to another place.
    assert "is a folder that the workers tls://" in refusal(topology, "--store", "/proc/self/cwd/store")


def test_a_worker_with_another_version_is_named(topology):
    stray = topology.add("stray", like="worker", PYTHONPATH=".")
    (stray.folder / "fedloom.py").write_text("__version__ = '0.0.1'")
    stray.start()
    try:
        wait_for(lambda: "Registered to" in stray.log.read_text(), START_S)
        address = stray.log.read_text().partition("Start worker at:")[2].split()[0]
        assert f"in Dask's cluster {address} has 0.0.1. Install" in refusal(topology)
    finally:
        stray.kill()


def test_runs_end_as_if_unbroken_whatever_fails(topology):
    victims = ["worker", "driver", "mlflow", "s3", "prefect", "proxy"]
    dealt = collections.defaultdict(collections.Counter)
    for strategy, in_one_run in faults.survive(topology, victims, seed=0, rounds=80, deadline_s=900):
        dealt[strategy] += in_one_run
    assert dealt == {strategy: collections.Counter(victims) for strategy in faults.STRATEGIES}


def test_no_secret_is_in_a_database_a_log_an_artifact_or_the_store(topology, deployed_run):
    """Last, so that it also reads what the faults have left."""
    places = {name: topology.postgres_client("pg_dump", name) for name in ("prefect", "mlflow")}
    for name, service in topology.services.items():
        # Unlike rglob, os.walk does not mind a folder that MinIO removes meanwhile.
        kept = (Path(folder, file) for folder, _, names in os.walk(service.folder) for file in names)
        files = [service.log] if name == "postgres" else [service.log, *kept]
        places |= {file: file.read_bytes() for file in files if file.is_file() and not NOT_OURS.search(str(file))}

    assert all(deployed_run.info.run_id.encode() in places[name] for name in ("prefect", "mlflow"))
    for name, secret in topology.secrets.items():
        assert [place for place, content in places.items() if secret.encode() in content] == [], name
