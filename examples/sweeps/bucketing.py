"""The partition and the model of Karimireddy et al. 2022."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

Integers = NDArray[np.int64]


def sorted_by_label(labels: Integers, random: np.random.Generator, honest: int, attackers: int) -> list[Integers]:
    """The honest clients share the rows in order of label. Attackers come last, with the one row that each needs."""
    rows = np.arange(len(labels))
    kept = rows[:-attackers]
    spared = rows[-attackers:]
    by_label = kept[np.argsort(labels[kept], kind="stable")]
    return [*np.array_split(by_label, honest), *np.split(spared, attackers)]


class Net(nn.Module):
    def __init__(self, spec: Any) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 32, kernel_size=3),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=3),
            nn.MaxPool2d(2),
            nn.Dropout2d(0.25),
        )
        self.classifier = nn.Sequential(nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, spec.outputs))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.features(images).flatten(1))
        return logits
