import contextlib

import pytest
import torch

from fedloom.sweeps.corrections import ARITHMETIC, corrected_since
from tests import tiny

CENTRAL = {"privacy": {"type": "central", "clipping_radius": 1.0, "noise_multiplier": 1.0}}


class Counting(torch.nn.Linear):
    def __init__(self, spec):
        super().__init__(4, 3)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


@pytest.mark.parametrize(
    ("overrides", "touched"),
    [
        ({}, []),
        ({"model": "mlp", "strategy": {"type": "SCAFFOLD"}, "server.optimizer": "fedadam"}, []),
        (CENTRAL, [1]),
        ({"model": lambda spec: torch.nn.Linear(4, 3)}, [1]),
        ({"model": Counting}, [1, 2]),
        ({"client": "Ditto", "data.test_set": "matched"}, [1, 2]),
        ({"evaluation.finetune.epochs": 1, "data.test_set": "matched"}, [1, 2]),
        ({"strategy": {"type": "qFedAvg"}}, [1, 2]),
        ({"train.loss": "torch.nn.functional:cross_entropy"}, [1, 2]),
        ({"aggregation": {"type": "trimmed_mean", "trim_fraction": 0.2}}, [1, 2]),
    ],
)
def test_the_versions_whose_runs_are_touched(overrides, touched):
    with contextlib.closing(tiny.start(tiny.experiment(overrides))) as run:
        assert [version for version in range(1, ARITHMETIC + 1) if corrected_since(version, run)] == touched
