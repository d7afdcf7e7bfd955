"""A user's own file, which the workers do not have."""

import os
import threading

import numpy as np
import torch

import fedloom


def data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 8)).astype(np.float32)
    y = (x @ rng.normal(size=(8, 3))).argmax(1)
    return fedloom.Data(train=(x[:800], y[:800]), test=(x[800:], y[800:]), clients=np.arange(800) % 40)


def loss(outputs, targets):
    """On a worker it dawdles, so that faults find tasks under way, and a run lasts without taking the CPU."""
    # A loss that uses the module `time` would be left to the plain trainer.
    threading.Event().wait(float(os.environ.get("TEST_PAUSE_S", 0)))
    return torch.nn.functional.cross_entropy(outputs, targets)
