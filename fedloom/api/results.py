"""Loading the result of a tracked run."""

import functools
import json
from typing import Any

import pandas as pd
import safetensors.torch

from fedloom.engine.simulate import Result
from fedloom.runtime.mlflow.runs import FinishedRun
from fedloom.runtime.stored_run import PersonalWeights, StorePath


def load_result(run_id: str, *, objects: Any = None, store: StorePath = None, edited_code: bool = False) -> Result:
    """Load the result of a tracked run that has ended. `run_id` may be just the start of the id.

    The other arguments are as for `load_model`. Only the personal models of a run of fedloom 0.1 or 0.2 need them.
    """
    run = FinishedRun.find(run_id)
    run.require_ended()
    with run.files("weights.safetensors", "model.json", "history.csv", "uploads.parquet", "clients.csv") as files:
        weights_file, model_file, history, uploads, clients = files
        weights = safetensors.torch.load_file(weights_file)
        in_order = [name for name in json.loads(model_file.read_text()).get("tensors", []) if name in weights]
        weights = {name: weights[name] for name in [*in_order, *weights]}
        personal = PersonalWeights(run, objects, store, edited_code)
        return Result(
            run.tags["fedloom.status"],
            weights,
            run.tags["weights.sha256"],
            pd.read_csv(history),
            pd.read_parquet(uploads),
            pd.read_csv(clients),
            functools.partial(personal.state_dict, weights=dict(weights)),
            run.run_id,
        )
