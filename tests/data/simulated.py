"""Short runs on a researcher's own arrays."""

import numpy as np

import fedloom

X = np.random.default_rng(0).normal(size=(240, 3)).astype(np.float32)
CLIENTS = np.arange(200) % 4


def held_out(y, **fields):
    """X with these targets. The last 40 rows are the test set."""
    return fedloom.Data((X[:200], y[:200]), (X[200:], y[200:]), clients=CLIENTS, **fields)


def options(source, loss=None, trainer="auto", metrics=(), rounds=8, data=(), **others):
    return {
        "data": {"source": source, **dict(data)},
        "model": "linear",
        "strategy": {"type": "FedAvg", "fraction_of_clients_per_round": 1},
        "train": {"loss": loss, "trainer": trainer, "optimizer": {"learning_rate": 0.1}},
        "evaluation": {"metrics": list(metrics)},
        "stop": {"rounds": rounds},
    } | others


def simulate(source, **given):
    return fedloom.simulate(options(source, **given))


def last(result, metric):
    return result.history[metric].iloc[-1]
