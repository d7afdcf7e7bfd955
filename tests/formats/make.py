"""Store sample runs of the current format, once, when it is new: python -m tests.formats.make"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import fedloom
from fedloom.runtime.runtime import open_runtime
from fedloom.storage.records import FORMAT
from fedloom.storage.store import Store
from tests import tiny

STORED_ROUNDS, ALL_ROUNDS = 3, 6
SAMPLES = {
    "synchronous": {
        "strategy": {"type": "SCAFFOLD", "fraction_of_clients_per_round": 0.5},
        "server.optimizer": "fedadam",
    },
    "asynchronous": {
        "strategy": {"type": "FedBuff", "concurrency": 4, "buffer_size": 2},
        "devices": {"delays": "lognormal", "dropout_rate": 0.2},
        "train": {"keep_state": True, "optimizer": {"momentum": 0.5}},
        "server.optimizer": "momentum",
    },
    "private": {
        "privacy": {"type": "central", "clipping_radius": 1.0, "noise_multiplier": 1.0, "adaptive_clipping": {}}
    },
    "personal": {
        "client": "APFL",
        "model": {"type": "mlp", "hidden": [3], "local": ["layers.0.bias"]},
        "data.test_set": "matched",
        "strategy": {"type": "FedBuff", "concurrency": 4, "buffer_size": 2},
        "train.steps": 3,
        "devices": {"delays": "lognormal", "partial_work": {"fraction": 0.5}},
    },
    "learning": {
        "model": {"type": "mlp", "hidden": [3]},
        "strategy": {"type": "FedGen", "generator_steps": 2},
    },
    "sharded": {"server": {"shards": 2, "optimizer": "adam"}},
}


def make(target, home):
    store = Store(f"{home}/samples")
    expected = {}
    with open_runtime(workers=1, store=store):
        from fedloom.flows.experiment import experiment

        for name, overrides in SAMPLES.items():
            run_id = experiment(tiny.experiment(overrides | {"stop.rounds": STORED_ROUNDS})).run_id
            whole = fedloom.simulate(tiny.experiment(overrides | {"stop.rounds": ALL_ROUNDS}))
            history = whole.history.dropna(axis="columns", how="all").to_dict("list")
            expected[name] = {"run_id": run_id, "weights": tiny.flat(whole.weights).tolist(), "history": history}

    shutil.copytree(store.url, target, ignore=shutil.ignore_patterns(".*"))
    # Nothing of this machine stays in them.
    for record in target.glob("runs/*/*.json"):
        record.write_text(record.read_text().replace(tiny.__file__, "tests/tiny.py"))
    for lease in target.glob("runs/*/lease/*"):
        lease.write_text(json.dumps(json.loads(lease.read_text()) | {"host": "laptop", "machine": "laptop"}))
    (target / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    if (folder := Path(__file__).with_name(str(FORMAT))).exists():
        sys.exit(f"{folder} exists. Users have runs like these, so they must never be made again.")
    with tempfile.TemporaryDirectory() as temporary:
        for variable in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI", "DASK_SCHEDULER_ADDRESS", "FEDLOOM_STORE"):
            os.environ.pop(variable, None)
        os.environ["FEDLOOM_HOME"] = temporary
        make(folder, temporary)
