"""A user's module, which tests copy beside their options. Files beside it make it fail or dawdle."""

import time
from pathlib import Path

import torch


def loss(outputs, targets):
    if Path(__file__).with_name("fail").exists():
        raise OSError("the licence server is down")
    if Path(__file__).with_name("dawdle").exists():
        time.sleep(0.2)
    return torch.nn.functional.cross_entropy(outputs, targets)
