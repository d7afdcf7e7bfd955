"""A user's module, which tests copy beside their options. Files beside it make it fail or dawdle."""

import multiprocessing
import time
from pathlib import Path

import torch


def model(spec):
    if Path(__file__).with_name("fail").exists():
        raise KeyError("width")
    return torch.nn.Linear(spec.input_shape[0], spec.outputs)


def loss(outputs, targets):
    is_on_worker = multiprocessing.parent_process() is not None
    if is_on_worker and Path(__file__).with_name("fail").exists():
        raise OSError("the licence server is down")
    if Path(__file__).with_name("dawdle").exists():
        time.sleep(0.2)
    return torch.nn.functional.cross_entropy(outputs, targets)
