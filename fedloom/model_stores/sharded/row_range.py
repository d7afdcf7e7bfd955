"""A range of one parameter's rows, and their optimizer state. Only making it costs in proportion to its size."""

from collections.abc import Iterator

import numpy as np

from fedloom.aggregation.optimizers import Ftrl, Moments
from fedloom.core.numeric import Array
from fedloom.model_stores.sharded.plan import ShardedParameter

NUMBERS_AT_ONCE = 2**22
"""Bounds what a step, a file or a pull holds beside the table itself."""


class RowRange:
    """One shard's rows of one parameter. Its methods count rows from the range's start, and take them in order."""

    def __init__(self, parameter: ShardedParameter, rows: range) -> None:
        self.parameter = parameter
        self.start = rows.start
        self.weights = np.zeros((len(rows), parameter.width), np.float32)
        if parameter.initializer:
            parameter.initializer.fill(self.weights, rows.start)
        self.zeros = self._zeros_in(self.weights)
        """How many weights are zero. It is counted only under FTRL."""
        self._is_live = np.zeros(len(rows), bool)
        # Moments are packed in the order in which rows first get them. Place 0 holds the zeros of all the others.
        self._moments: Moments = {}
        self._places = np.zeros(len(rows), np.min_scalar_type(len(rows)))
        self._placed = 0

    def live_rows(self) -> Iterator[Array]:
        """The rows that were ever written, in pieces. Any other has zero moments, so no optimizer would move it."""
        rows = np.flatnonzero(self._is_live)
        height = max(NUMBERS_AT_ONCE // self.parameter.width, 1)
        return (rows[top : top + height] for top in range(0, len(rows), height))

    def moments_of(self, rows: Array) -> Moments:
        return {name: packed[self._places[rows]] for name, packed in self._moments.items()}

    def write(self, rows: Array, weights: Array, moments: Moments) -> None:
        self.zeros += self._zeros_in(weights) - self._zeros_in(self.weights[rows])
        self.weights[rows] = weights
        self._is_live[rows] = True
        if not moments:
            return
        new = rows[self._places[rows] == 0]
        self._places[new] = self._placed + 1 + np.arange(len(new))
        self._placed += len(new)
        for name, values in moments.items():
            old = self._moments.get(name, values[:0])
            if len(old) <= self._placed:
                capacity = 1 + min(2 * self._placed, len(self.weights))
                self._moments[name] = np.zeros((capacity, self.parameter.width), np.float32)
                self._moments[name][: len(old)] = old
            self._moments[name][self._places[rows]] = values

    def step(self, sent: Array, change: Array, step: int) -> bool:
        """Take one optimizer step, given the change of the rows `sent`. Returns whether the weights stayed finite."""
        if self.parameter.optimizer.is_lazy:
            return self._step(sent, change, step)
        self._is_live[sent] = True
        is_finite = True
        for rows in self.live_rows():
            among = slice(*np.searchsorted(sent, [rows[0], rows[-1] + 1]))
            padded = np.zeros((len(rows), self.parameter.width), np.float32)
            padded[np.searchsorted(rows, sent[among])] = change[among]
            is_finite &= self._step(rows, padded, step)
        return is_finite

    def _step(self, rows: Array, change: Array, step: int) -> bool:
        moments = self.moments_of(rows)
        weights = self.parameter.optimizer.step(self.weights[rows], change, moments, step)
        self.write(rows, weights, moments)
        return bool(np.isfinite(weights).all())

    def _zeros_in(self, weights: Array) -> int:
        return weights.size - int(np.count_nonzero(weights)) if isinstance(self.parameter.optimizer, Ftrl) else 0
