"""Sharded data as training sees it: a few memory-mapped arrays and an index."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from fedloom.numeric import Array


@dataclass(frozen=True)
class Spec:
    """What a model must fit. A user's model factory is given one.

    classification: targets are class numbers [n], and a model returns logits [n, outputs].
    regression: targets and a model's outputs are floats [n, outputs].
    next_token: targets are token ids [n, length], and a model returns logits [n, length, outputs].
    """

    input_shape: tuple[int, ...]
    outputs: int
    task: Literal["classification", "regression", "next_token"]
    vocabulary: int | None = None
    """Set where the inputs are integer ids: how many there are."""


@dataclass(frozen=True)
class Split:
    """Rows in client order: client k's are offsets[k]:offsets[k + 1]. Any after the last are nobody's."""

    x: Array
    y: Array
    offsets: Array

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def sizes(self) -> Array:
        return np.diff(self.offsets)


@dataclass(frozen=True)
class Shards:
    url: str
    """Where they are kept, for `open_shards` in another process."""
    digest: str
    """A hash of all that made them."""
    spec: Spec
    train: Split
    validation: Split
    test: Split
    divisor: float
    """A model is given x / divisor as float32, or x as int64 where the inputs are ids."""
    labels: tuple[str, ...]
    """The name of each class, under classification."""
    preprocessing: dict[str, Any]
    """What turns raw input into x, as JSON. It is saved with the model."""
    notes: tuple[str, ...]
    """What the user should know about how the files were read."""

    @property
    def clients(self) -> int:
        return len(self.train.offsets) - 1

    def label_counts(self) -> Array:
        """Training examples by client and class. Only under classification."""
        owners = np.repeat(np.arange(self.clients), self.train.sizes)
        cells = np.bincount(
            owners * self.spec.outputs + self.train.y, minlength=self.clients * self.spec.outputs
        )
        return cells.reshape(self.clients, self.spec.outputs)
