"""A user's module, which tests copy beside their options. Files beside it make it fail or dawdle."""

import multiprocessing
import os
import time
from pathlib import Path

import torch


def is_set(switch):
    # A switch stands for an outage. With `exists`, fedloom would take it for an input, and run the cells anew.
    return os.access(Path(__file__).with_name(switch), os.F_OK)


def model(spec):
    if is_set("fail"):
        raise KeyError("width")
    return torch.nn.Linear(spec.input_shape[0], spec.outputs)


def loss(outputs, targets):
    is_on_worker = multiprocessing.parent_process() is not None
    if is_on_worker and is_set("fail"):
        raise OSError("the licence server is down")
    if is_set("dawdle"):
        time.sleep(0.2)
    return torch.nn.functional.cross_entropy(outputs, targets)
