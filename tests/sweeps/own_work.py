"""A researcher's own data, losses, metrics and strategy."""

import numpy as np
import torch

import fedloom
from fedloom.data.preparation import prepare
from fedloom.storage.store import Store


def two_views(shuffled=False):
    """Four clients with two classes each, which mean the opposite to every second client. It has a test set."""
    rng = np.random.default_rng(0)
    parts = []
    for size in (40, 20):
        clients = np.repeat(np.arange(4), size)
        x = rng.normal(size=(len(clients), 3)).astype("f4")
        parts.append((x, (x[:, 0] > 0) ^ (clients % 2), clients))
    (x, y, clients), (test_x, test_y, test_clients) = parts
    test_y = rng.permutation(test_y) if shuffled else test_y
    return fedloom.Data(train=(x, y), test=(test_x, test_y), clients=clients, test_clients=test_clients)


def numbered():
    """Rows whose last input tells which they are. There is no test set."""
    x = np.random.default_rng(0).normal(size=(120, 3)).astype("f4")
    x[:, -1] = np.arange(len(x)) / len(x)
    return fedloom.Data(train=(x, (x[:, 0] > 0).astype(int)), clients=np.arange(len(x)) % 4)


def masks():
    x = np.random.default_rng(0).normal(size=(160, 6)).astype("f4")
    return fedloom.Data(train=(x, (x > 0).astype("f4")), clients=np.arange(len(x)) % 4, task="regression")


def dice_loss(outputs, targets):
    found = outputs.sigmoid()
    return 1 - 2 * (found * targets).sum() / (found.sum() + targets.sum())


def dice(outputs, targets):
    found = outputs > 0
    return 2 * (found * targets).sum() / (found.sum() + targets.sum())


def spill(outputs, targets):
    """Its name does not tell that less is better."""
    return torch.mean(((outputs > 0) != targets).float())


class Empty(fedloom.Strategy):
    pass


class OwnOptimizer(fedloom.Client):
    def train(self, task):
        model = task.model(task.weights)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for inputs, targets in task.batches():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        return model


def source(function, **args):
    return {"type": "python", "factory": f"{__name__}:{function.__name__}", "args": args}


def shards_of(options):
    return prepare(options.data, options.seed, Store.at())
