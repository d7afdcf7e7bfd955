"""Experiments that the strategies' tests share."""

import numpy as np

import fedloom
from fedloom.options.experiment import Experiment
from fedloom.options.loading import load_experiment
from fedloom.options.overrides import override
from tests import tiny

DELAYS = {
    "type": "groups",
    "groups": [
        {"fraction": 0.5, "delay_ms": 0},
        {"fraction": 0.34, "delay_ms": 40},
        {"fraction": 0.16, "delay_ms": 130},
    ],
}


def experiment(strategy, rounds=3, overrides=None, **data):
    """`tiny`'s clients with delays, taking two full-batch steps from zero. The second makes a broken one NaN."""
    base = tiny.experiment(**data).model_dump(mode="json", include={"data"}) | {
        "model": {"init": "zeros"},
        "train": {"epochs": 2, "batch_size": "full"},
        "devices": {"delays": DELAYS},
        "evaluation": {"every": rounds},
        "stop": {"rounds": rounds},
    }
    return load_experiment(base, override(Experiment, {"strategy": strategy}, overrides or {}))


def simulate(*arguments, **keywords):
    return fedloom.simulate(experiment(*arguments, **keywords))


def matrix(result):
    """A linear model's weights, with its bias as the last column."""
    weight, bias = result.weights.values()
    return np.c_[weight.numpy(), bias.numpy()]


def trace(folder, text, **options):
    """The overrides for devices as this CSV text describes them."""
    file = folder / "trace.csv"
    file.write_text(text)
    return {"devices.delays": {"type": "trace", "path": str(file), **options}}


def crowd(clients):
    """One row for each client."""
    y = np.arange(clients) % 2
    x = y[:, None].astype("f4")
    return fedloom.Data(train=(x, y), test=(x[:4], y[:4]), clients=np.arange(clients))
