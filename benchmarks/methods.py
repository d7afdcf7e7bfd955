"""What client methods and later strategies cost, against FedAvg, on MNIST's 2NN.

    python -m benchmarks.methods DATA_FOLDER [cost] [memory]

The folder holds mnist/, as docs/development.md describes.
"""

import os
import statistics
import time
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from benchmarks.command import measure_each
from benchmarks.stages import mnist
from fedloom.data.preparation import prepare
from fedloom.engine.run import Run
from fedloom.storage.store import Store

TIMED: dict[str, dict[str, Any]] = {
    "FedAvg": {},
    "FedProx": {"train.proximal_mu": 0.01},
    "FedPer": {"client": "FedPer"},
    "Ditto": {"client": "Ditto"},
    **{name: {"strategy": name} for name in ("FedDyn", "FedNova", "SCAFFOLD")},
}


def start(data: Path, overrides: dict[str, Any], rounds: int) -> Run:
    options = mnist(data, overrides | {"data.test_set": "matched"}, rounds)
    return Run(options, prepare(options.data, options.seed, Store.at()))


def cpu_seconds_of_a_round(run: Run) -> float:
    begun = time.process_time()
    run.train()
    run.aggregate()
    return time.process_time() - begun


def cost(data: Path, rounds: int = 30, warm_up: int = 5) -> dict[str, Any]:
    """A round's CPU time over FedAvg's: the median, and the quartiles. The runs take turns, on one core."""
    runs = {name: start(data, overrides, rounds) for name, overrides in TIMED.items()}
    turns = [{name: cpu_seconds_of_a_round(run) for name, run in runs.items()} for _ in range(rounds)][warm_up:]
    figures: dict[str, Any] = {"FedAvg_s": statistics.median(turn["FedAvg"] for turn in turns)}
    for name in list(runs)[1:]:
        low, median, high = statistics.quantiles([turn[name] / turn["FedAvg"] for turn in turns])
        figures[name] = {"ratio": median, "quartiles": [low, high]}
    return figures


def memory(data: Path, limit_mb: int = 128, rounds: int = 250) -> dict[str, Any]:
    """Ditto on 1,000 clients, ten a round: the size of their personal models, and how far the process grows."""
    with mock.patch.dict(os.environ, FEDLOOM_CLIENT_STATE_MB=str(limit_mb)):
        crowd = {"data.partition.clients": 1000, "strategy.fraction_of_clients_per_round": 0.01}
        run = start(data, TIMED["Ditto"] | crowd, rounds)
    process = psutil.Process()
    resident = []
    held = []
    for _ in range(rounds):
        cpu_seconds_of_a_round(run)
        # Less the shards, which are mapped from their files.
        resident.append(process.memory_info().rss - process.memory_info().shared)
        held.append(run.client_states._cached_bytes)
    models = int((run.state.applied > 0).sum())
    return {
        "personal_models": models,
        "their_mb": models * run.state.weights.nbytes / 2**20,
        "limit_mb": limit_mb,
        "most_held_mb": max(held) / 2**20,
        "process_growth_mb": (max(resident) - resident[0]) / 2**20,
    }


if __name__ == "__main__":
    measure_each(__doc__, cost, memory)
