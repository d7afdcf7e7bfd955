"""A million clients of 10 examples and 16 features, 1,000 of them a round.

python -m benchmarks.scale time      a round among them, against a round among 10,000, in turns on one Dask cluster
python -m benchmarks.scale memory    all the processes of one `fedloom run`, over 2,000 rounds (Linux)
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import fedloom

FEW = 10_000
MANY = 1_000_000
PER_ROUND = 1_000
EXAMPLES = 10
FEATURES = 16
CLASSES = 10
TEST_EXAMPLES = 2_000


def population(clients: int) -> fedloom.Data:
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((CLASSES, FEATURES), np.float32)
    y = rng.integers(CLASSES, size=clients * EXAMPLES + TEST_EXAMPLES)
    x = rng.standard_normal((len(y), FEATURES), np.float32)
    for rows in np.array_split(np.arange(len(y)), 100):
        x[rows] += centres[y[rows]]
    test = slice(TEST_EXAMPLES)
    train = slice(TEST_EXAMPLES, None)
    owners = np.repeat(np.arange(clients), EXAMPLES)
    return fedloom.Data(train=(x[train], y[train]), test=(x[test], y[test]), clients=owners)


def experiment(clients: int, rounds: int, per_round: int = PER_ROUND) -> dict[str, Any]:
    return {
        "data": {"source": {"type": "python", "factory": f"{__file__}:population", "args": {"clients": clients}}},
        "strategy": {"type": "FedAvg", "fraction_of_clients_per_round": per_round / clients},
        "stop": {"rounds": rounds},
    }


def compare_rounds(rounds: int) -> None:
    from distributed import Client

    from fedloom.data.preparation import prepare
    from fedloom.engine.run import Run
    from fedloom.options.loading import load_experiment
    from fedloom.runtime.dask.executor import DaskExecutor
    from fedloom.runtime.dask.local_cluster import local_cluster
    from fedloom.storage.store import Store

    with local_cluster(2) as cluster, Client(cluster.wait_until_ready(), set_as_default=False) as client:
        executor = DaskExecutor(client)
        runs = {}
        for clients in (FEW, MANY):
            options = load_experiment(experiment(clients, rounds))
            runs[clients] = Run(options, prepare(options.data, options.seed, Store.at()), executor)
            runs[clients].train()
            runs[clients].aggregate()
            runs[clients].evaluate()
            runs[clients].collect()
        seconds: dict[int, list[tuple[float, float]]] = {clients: [] for clients in runs}
        for _ in range(rounds):
            for clients, run in runs.items():
                start = time.perf_counter()
                run.train()
                run.aggregate()
                trained = time.perf_counter()
                run.evaluate()
                seconds[clients].append((trained - start, time.perf_counter() - start))
                assert len(run.take_new_rows().uploads) == PER_ROUND

    print(f"{'median ms a round':<22}{FEW:>12,}{MANY:>12,}{'ratio':>8}")
    for column, label in enumerate(["without evaluation", "with evaluation"]):
        few, many = (1000 * statistics.median(each[column] for each in seconds[clients]) for clients in runs)
        print(f"{label:<22}{few:>12.1f}{many:>12.1f}{many / few:>8.2f}")


def watch_memory(rounds: int, clients: int, per_round: int, home: Path) -> None:
    """PSS counts a shared page once. The heap leaves out mapped files, such as the shards, which the OS can drop."""
    file = home / "options.json"
    file.write_text(json.dumps(experiment(clients, rounds, per_round)))
    command = [sys.executable, "-m", "fedloom", "run", str(file), "--workers", "2", "--json"]
    samples = []
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            saved = (int(each.name) for each in home.glob("store/runs/*/checkpoints/*"))
            samples.append((max(saved, default=0), *_megabytes_of_tree(driver.pid)))
            time.sleep(1)
    if driver.returncode:
        sys.exit(driver.returncode)

    print(f"Peak of all processes, sharding and the report included: {max(pss for _, pss, _ in samples):,.0f} MB")
    print(f"{'median MB in rounds':<22}{'PSS':>8}{'heap':>8}")
    step = rounds // 5
    for first in range(1, rounds, step):
        within = [each for round, *each in samples if first <= round < min(first + step, rounds)]
        if within:
            pss, heap = np.median(within, axis=0)
            print(f"{f'{first:,} to {first + step - 1:,}':<22}{pss:>8,.0f}{heap:>8,.0f}")


def _megabytes_of_tree(pid: int) -> tuple[float, float]:
    rollups = ""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(OSError):
                rollups += Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    pss, heap = (sum(map(int, re.findall(rf"^{field}: +(\d+)", rollups, re.M))) / 1024 for field in ("Pss", "Pss_Anon"))
    return pss, heap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--rounds", type=int, help="by default 50 for time, and 2,000 for memory")
    parser.add_argument("--clients", type=int, default=MANY, help="for memory")
    parser.add_argument("--per-round", type=int, default=PER_ROUND, help="for memory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        for name in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI", "DASK_SCHEDULER_ADDRESS", "FEDLOOM_STORE"):
            os.environ.pop(name, None)
        os.environ["FEDLOOM_HOME"] = home
        if arguments.what == "time":
            compare_rounds(arguments.rounds or 50)
        else:
            watch_memory(arguments.rounds or 2000, arguments.clients, arguments.per_round, Path(home))


if __name__ == "__main__":
    main()
