"""Runs on a topology whose processes and proxies fail at random, compared with the same runs unbroken."""

import collections
import contextlib
import itertools
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pandas as pd

import fedloom
from fedloom.storage.records import run_folder
from fedloom.storage.store import Store
from tests.faulty_proxy import STATUSES, Fault, Proxy
from tests.infra.topology import START_S
from tests.running import wait_for, write_options

STRATEGIES = {
    "FedAvg": {"type": "FedAvg", "fraction_of_clients_per_round": 0.15},
    "FedBuff": {"type": "FedBuff", "concurrency": 8, "buffer_size": 4},
}
_LONGEST_GAP_S, _LONGEST_OUTAGE_S = 2.0, 3.0


def experiment(strategy, seed, rounds):
    """With every kind of state: the server's optimizer, the clients' own, and uploads in flight."""
    return {
        "name": f"faults-{strategy}-{seed}",
        "seed": seed,
        "data": {"source": {"type": "python", "factory": f"{Path(__file__).with_name('unhurried.py')}:data"}},
        "train": {
            "batch_size": "full",
            "optimizer": {"momentum": 0.5},
            "keep_state": True,
            "loss": f"{Path(__file__).with_name('unhurried.py')}:loss",
        },
        "strategy": STRATEGIES[strategy],
        "devices": {"delays": "lognormal", "dropout_rate": 0.1},
        "server": {"optimizer": "momentum"},
        "stop": {"rounds": rounds},
    }


def survive(topology, victims, seed, rounds, deadline_s):
    """Deal one fault to each of `victims`, in a seeded order, over as many runs as that takes. Yields each run."""
    chance, deadline = random.Random(seed), time.monotonic() + deadline_s
    waiting = {name: collections.deque(chance.sample(victims, len(victims))) for name in STRATEGIES}
    for number, strategy in enumerate(itertools.cycle(STRATEGIES)):
        if not any(waiting.values()):
            return
        if waiting[strategy]:
            trial = Trial(topology, experiment(strategy, seed + number, rounds), chance, deadline)
            with trial.behind_proxies():
                trial.play(waiting[strategy])
            trial.compare_with_unbroken_run()
            yield strategy, trial.dealt


class Trial:
    def __init__(self, topology, options, chance, deadline):
        self.topology, self.options, self.chance, self.deadline = topology, options, chance, deadline
        self.store = Store(f"s3://fedloom/{options['name']}")
        # So little that the clients' states spill.
        self.driver = topology.driver(options["name"], FEDLOOM_STORE=self.store.url, FEDLOOM_CLIENT_STATE_MB="0.02")
        self.mlflow = topology.mlflow()
        self.dealt, self._back_at, self._starts = collections.Counter(), {}, 0

    @contextlib.contextmanager
    def behind_proxies(self):
        """The driver reaches MLflow and Prefect only through them."""
        env = self.driver.env
        with Proxy(env["MLFLOW_TRACKING_URI"]) as mlflow, Proxy(env["PREFECT_API_URL"]) as prefect:
            env.update(MLFLOW_TRACKING_URI=mlflow.url, PREFECT_API_URL=prefect.url)
            self.proxies = [mlflow, prefect]
            try:
                yield
            finally:
                self.driver.kill()

    def play(self, victims):
        """Outages overlap. A fault counts only if the run was under way."""
        self._start("run", write_options(self.driver.folder, self.options))
        while victims and self.driver.is_running:
            # Else, on a slow machine, every fault would come before the first round.
            if self.chance.random() < 0.5 or not self.dealt:
                self._wait_for_a_checkpoint()
            self._wait(self.chance.uniform(0, _LONGEST_GAP_S))
            if self.driver.is_running and self._strike(victims[0]):
                self.dealt[victims.popleft()] += 1
        self._wait()
        assert self.driver.process.returncode == 0, self.driver.tail()
        self.result = json.loads(self.driver.process.communicate()[0])
        self._mend_all()
        # A proxy's fault counts once both have answered with every status. If the run ended first, it is dealt again.
        complete = min(proxy.answered[status] for proxy in self.proxies for status in STATUSES)
        victims.extend(["proxy"] * (self.dealt["proxy"] - complete))
        self.dealt["proxy"] = complete

    def compare_with_unbroken_run(self):
        unbroken, run_id = fedloom.simulate(self.options), self.result["run_id"]
        assert self.result["weights_sha256"] == unbroken.weights_sha256
        (run,) = self.mlflow.search_runs([self.mlflow.get_experiment_by_name(self.options["name"]).experiment_id])
        assert (run.info.run_id, run.info.status) == (run_id, "FINISHED")
        assert tracked_metrics(self.mlflow, run_id) == metrics_of(unbroken.history)
        with tempfile.TemporaryDirectory() as folder:
            uploads = pd.read_parquet(self.mlflow.download_artifacts(run_id, "uploads.parquet", folder))
        pd.testing.assert_frame_equal(uploads, unbroken.uploads)
        assert len((run_folder(self.store, run_id) / "checkpoints").names()) <= 2
        # The flow runs of drivers that were killed never end.
        assert self._states_in_prefect() == ["COMPLETED"] + ["RUNNING"] * self.dealt["driver"]

    def _states_in_prefect(self):
        env = self.topology["setup"].env
        login = tuple(env["PREFECT_API_AUTH_STRING"].split(":"))
        named = {"flow_runs": {"name": {"any_": [self.options["name"]]}}}
        found = httpx.post(f"{env['PREFECT_API_URL']}/flow_runs/filter", json=named, auth=login, trust_env=False)
        return sorted(flow_run["state_type"] for flow_run in found.raise_for_status().json())

    def _strike(self, victim):
        if victim == "driver":
            self.driver.kill()
            if self.driver.process.returncode >= 0:
                return False
            self._mend_all()
            self._start("resume", self.run_id)
            return True
        if victim == "proxy":
            for proxy in self.proxies:
                self._make_fail(proxy)
            return True
        services = [each for name, each in self.topology.services.items() if name.partition("-")[0] == victim]
        if not (running := [each for each in services if each.is_running]):
            return False
        service = self.chance.choice(running)
        service.kill()
        self._back_at[service.name] = time.monotonic() + self.chance.uniform(0, _LONGEST_OUTAGE_S)
        return True

    def _make_fail(self, proxy):
        """It answers once with each status, at times after the server has done what was asked."""
        for status in self.chance.sample(STATUSES, len(STATUSES)):
            proxy.faults.append(Fault(status, is_carried_out=self.chance.random() < 0.5))
            if self.chance.random() < 0.5:
                proxy.faults.append(None)

    def _start(self, *arguments):
        """Returns once the driver has taken the run's lease."""

        def has_lease():
            assert self.driver.is_running, self.driver.tail()
            time.sleep(0.2)
            runs = (self.store / "runs").names()
            self.run_id = runs and runs[0]
            folder = run_folder(self.store, self.run_id)
            return runs and folder.exists("run.json") and len((folder / "lease").names()) == self._starts

        self._starts += 1
        self.driver.start([sys.executable, "-m", "fedloom", *arguments, "--json"], stdout=subprocess.PIPE)
        wait_for(has_lease, START_S)

    def _wait_for_a_checkpoint(self):
        # In MinIO's own folder, since MinIO may be down.
        objects = self.topology["s3"].folder / "objects"
        folder = objects / run_folder(self.store, self.run_id).url.removeprefix("s3://") / "checkpoints"
        before = set(folder.glob("*"))
        self._wait(until=lambda: set(folder.glob("*")) - before)

    def _wait(self, seconds=math.inf, until=lambda: False):
        """At most until the driver ends."""
        end = time.monotonic() + seconds
        while self.driver.is_running and time.monotonic() < end and not until():
            assert time.monotonic() < self.deadline, self.driver.tail()
            self._restart(due=time.monotonic())
            time.sleep(0.1)

    def _restart(self, due):
        """As Docker would. That includes the workers, which end when they lose their scheduler."""
        for service in self._servers():
            if not service.is_running and self._back_at.get(service.name, 0) <= due:
                service.start()

    def _mend_all(self):
        self._restart(due=math.inf)
        for service in self._servers():
            if not service.name.startswith("worker"):
                service.wait_until_healthy()
        self._restart(due=math.inf)

    def _servers(self):
        return [self.topology[name] for name in ("s3", "mlflow", "prefect", "scheduler", "worker-1", "worker-2")]


def tracked_metrics(mlflow, run_id):
    """Every point that MLflow has, repeats included, but for those of real time and memory."""
    names = [name for name in mlflow.get_run(run_id).data.metrics if not name.startswith("system/")]
    return {name: sorted((each.step, each.value) for each in mlflow.get_metric_history(run_id, name)) for name in names}


def metrics_of(history):
    columns = history.set_index(history["round"]).dropna(axis="columns", how="all")
    return {name: list(column.dropna().items()) for name, column in columns.items()}
