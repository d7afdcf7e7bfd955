"""Ways for a user's code to count its calls, and to draw at random. Tests load this file as a user's own."""

import collections
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import torch
from torch import nn
from torch.nn import functional

CALLS = 0
SEEN = {"calls": [0]}
STEPS = itertools.count(1)
RANDOM = np.random.default_rng(0)


def by_global():
    global CALLS
    CALLS += 1
    return CALLS


def by_global_container():
    SEEN["calls"][0] += 1
    return SEEN["calls"][0]


def by_default_argument(seen=[]):  # noqa: B006
    seen.append(None)
    return len(seen)


def by_function_attribute():
    by_function_attribute.calls = getattr(by_function_attribute, "calls", 0) + 1
    return by_function_attribute.calls


@functools.cache
def singleton():
    return []


def by_cache():
    singleton().append(None)
    return len(singleton())


def closure():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


class Base:
    calls = 0


class InClass(Base):
    def __call__(self):
        Base.calls += 1
        return Base.calls


@dataclasses.dataclass(slots=True)
class InSlots:
    calls: int = 0

    def count(self):
        self.calls += 1
        return self.calls


class InUnsavedBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.float64), persistent=False)

    def forward(self):
        return int(self.calls.add_(1))


class InNewBuffer(nn.Module):
    def forward(self):
        self.register_buffer("calls", getattr(self, "calls", torch.zeros(())) + 1, persistent=False)
        return int(self.calls)


def in_first(held):
    held[0] += 1
    return int(held[0])


def in_nested(held):
    return in_first(held["a"][0].counts)


def in_log(log):
    log.append(None)
    return len(log)


COUNTERS = {
    "global": lambda: by_global,
    "global container": lambda: by_global_container,
    "global iterator": lambda: lambda: next(STEPS),
    "default argument": lambda: by_default_argument,
    "function attribute": lambda: by_function_attribute,
    "cache": lambda: by_cache,
    "closure": closure,
    "class attribute": InClass,
    "slots": lambda: InSlots().count,
    "unsaved buffer": InUnsavedBuffer,
    "new buffer": InNewBuffer,
    "nested": lambda: functools.partial(in_nested, {"a": (types.SimpleNamespace(counts=[0]),)}),
    "array": lambda: functools.partial(in_first, np.zeros(1)),
    "tensor": lambda: functools.partial(in_first, torch.zeros(1)),
    "counter": lambda: functools.partial(in_first, collections.Counter()),
    "deque": lambda: functools.partial(in_log, collections.deque()),
    "iterator": lambda: (lambda steps: lambda: next(steps))(iter(range(1, 10**6))),
}


class WarmingUp(nn.Module):
    """Halves its hidden values from its fourth pass on, later than any dry run would notice."""

    def __init__(self, count):
        super().__init__()
        self.first = nn.Linear(4, 6)
        self.last = nn.Linear(6, 3)
        self.calls = 0
        self.count = count

    def forward(self, x):
        hidden = self.first(x).relu()
        if not self.training:
            return self.last(hidden)
        if self.count is None:
            self.calls += 1
        calls = self.calls if self.count is None else self.count()
        return self.last(hidden * (0.5 if calls > 3 else 1.0))


def warming_up(spec, kind=None):
    return WarmingUp(COUNTERS[kind]() if kind else None)


class WarmingLoss:
    def __init__(self):
        self.seen = {"steps": 0}

    def __call__(self, outputs, targets):
        self.seen["steps"] += 1
        return functional.cross_entropy(outputs, targets) * (0.5 if self.seen["steps"] > 3 else 1.0)


warming_loss = WarmingLoss()


def steady(spec):
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))


GENERATORS = {
    "numpy": lambda: np.random.default_rng(0).random,
    "unseeded": lambda: np.random.default_rng().random,
    "legacy": lambda: np.random.RandomState(0).rand,
    "python": lambda: random.Random(0).random,
    "torch": lambda: (lambda own: lambda: torch.rand((), generator=own).item())(torch.Generator().manual_seed(0)),
    "global": lambda: lambda: RANDOM.random(),
}


class LayerDrop(nn.Module):
    """Skips a block at random."""

    def __init__(self, spec, kind):
        super().__init__()
        self.block = nn.Linear(4, 4)
        self.last = nn.Linear(4, 3)
        self.draw = GENERATORS[kind]()

    def forward(self, x):
        if not self.training or self.draw() > 0.3:
            x = x + self.block(x).relu()
        return self.last(x)


class Drawing(nn.Linear):
    """Keeps its latest draw in a buffer."""

    def __init__(self, spec, kind):
        super().__init__(4, 3)
        self.register_buffer("drawn", torch.zeros(()))
        self.draw = GENERATORS[kind]()

    def forward(self, x):
        if self.training:
            self.drawn.fill_(self.draw())
        return super().forward(x)


class LateGenerator(nn.Linear):
    def __init__(self, spec):
        super().__init__(4, 3)
        self.random = None

    def forward(self, x):
        if self.random is None:
            self.random = torch.Generator(x.device).manual_seed(0)
        return super().forward(x + torch.randn(x.shape, generator=self.random))


def rates():
    yield from itertools.cycle([1.0, 0.5])


RATES = rates()


class Yielding(nn.Linear):
    def __init__(self, spec):
        super().__init__(4, 3)

    def forward(self, x):
        return super().forward(x * next(RATES))
