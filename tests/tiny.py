"""Experiments small enough to check by hand, and ways to run them."""

import contextlib
import sys
import types

import numpy as np
import torch

import fedloom
from fedloom.data.preparation import prepare
from fedloom.engine.checkpoints import Checkpoints
from fedloom.engine.run import Run
from fedloom.engine.simulate import finish
from fedloom.options.loading import load_experiment
from fedloom.storage.store import Store

SIZES = (12, 30, 7, 21, 16, 9)


def blobs(sizes=SIZES, features=4, classes=3, broken=()):
    """Separable classes, on clients of these sizes. A broken client uploads NaN, given two steps or more."""
    rng = np.random.default_rng(0)
    centres = 2 * rng.normal(size=(classes, features))
    clients = np.repeat(np.arange(len(sizes)), sizes)
    y, test_y = np.arange(len(clients)) % classes, np.arange(60) % classes
    x, test_x = (centres[labels] + rng.normal(size=(len(labels), features)) for labels in (y, test_y))
    x[np.isin(clients, broken)] = 3e38
    return fedloom.Data(train=(x.astype("f4"), y), test=(test_x.astype("f4"), test_y), clients=clients)


def public_rows(count):
    """Rows like those of `blobs`, which no client has and no model is scored on."""
    x, y = blobs().test
    return fedloom.Data((x[:count] + 0.01, y[:count]))


def normalized(spec):
    """A model with buffers and with random draws of its own."""
    layers = torch.nn.Linear(spec.input_shape[0], 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2)
    return torch.nn.Sequential(*layers, torch.nn.Linear(8, spec.outputs))


def reference(function):
    """A `module:function` for any function, such as a test's own lambda."""
    module = sys.modules.setdefault("given", types.ModuleType("given"))
    setattr(module, name := f"function_{id(function)}", function)
    return f"given:{name}"


def experiment(overrides=None, **data):
    """Three rounds of FedAvg over all the clients of `blobs(**data)`, with dotted overrides."""
    base = {
        "data": {"source": {"type": "python", "factory": "tests.tiny:blobs", "args": data}},
        "strategy": {"fraction_of_clients_per_round": 1.0},
        "stop": {"rounds": 3},
    }
    return load_experiment(base, overrides)


def start(options, executor=None, **arguments):
    return Run(options, prepare(options.data, options.seed, Store.at()), executor, **arguments)


def run_rounds(run, count=1):
    last = run.state.round + count
    run.run_rounds(lambda phase: phase == "train" and run.state.round >= last)
    assert run.state.round == last


def resumed(options, after_rounds, folder, executor=None):
    """The result of a run that is dropped after a checkpoint, and continued from it. Its tables start there."""
    store = Store(str(folder))
    run = start(options, executor, folder=store)
    with contextlib.closing(run):
        run_rounds(run, after_rounds)
        Checkpoints(store).save(run)
    return finish(start(options, executor, folder=store, saved=Checkpoints(store).latest()))


def flat(weights):
    return torch.cat([tensor.reshape(-1) for tensor in weights.values()]).numpy()
