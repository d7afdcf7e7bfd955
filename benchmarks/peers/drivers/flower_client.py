"""Flower's client side. It is a module of its own, so that each Ray actor keeps its model and data."""

import functools
import json
from typing import Any

import common
import numpy as np
import torch
from flwr.app import Context
from flwr.client import Client, NumPyClient


@functools.cache
def workbench(written: str) -> tuple[common.Settings, torch.nn.Module, torch.optim.Optimizer]:
    settings = common.Settings(**json.loads(written))
    torch.set_num_threads(1)
    model = settings.new_model()
    return settings, model, torch.optim.SGD(model.parameters(), lr=settings.rate)


class Trainer(NumPyClient):
    def fit(self, parameters: list[np.ndarray], config: dict[str, Any]) -> tuple[list[np.ndarray], int, dict[str, Any]]:
        settings, model, optimizer = workbench(config["settings"])
        weights = [weight.detach().numpy() for weight in model.parameters()]
        for weight, sent in zip(weights, parameters, strict=True):
            weight[...] = sent
        x, y = settings.client_data(config["round"], config["client"])
        common.local_epoch(model, optimizer, x, y)
        return weights, len(y), {"client": config["client"]}


def new_client(context: Context) -> Client:
    return Trainer().to_client()
