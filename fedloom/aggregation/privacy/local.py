"""Noise that a client adds to its own update."""

from dataclasses import dataclass

import numpy as np

from fedloom.aggregation.stage import Stage, Update


@dataclass
class LocalNoise(Stage):
    deviation: float

    def apply(self, update: Update) -> None:
        update.delta += self.deviation * update.random("local noise").standard_normal(len(update.delta), np.float32)
