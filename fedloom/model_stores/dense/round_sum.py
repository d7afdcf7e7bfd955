"""A round's sum of updates, on the driver."""

from typing import Any

import numpy as np

from fedloom.aggregation.aggregators import Aggregator, NothingToReport
from fedloom.aggregation.pipeline import Pipeline
from fedloom.core.caching import cached_property
from fedloom.core.errors import InputError
from fedloom.core.numeric import Array, read_only
from fedloom.core.state import RunState
from fedloom.model_stores.base import RoundSum


class DenseSum(RoundSum):
    """The updates as the run's aggregation rule combines them."""

    def __init__(self, pipeline: Pipeline, state: RunState) -> None:
        self._pipeline = pipeline
        self._state = state
        self._by_element: tuple[Array, Array] | None = None
        """Σ weight × update and Σ weight, of the updates that came with a weight for each element."""
        self._whole_weight = 0.0
        """The total weight of the others."""

    @cached_property
    def aggregator(self) -> Aggregator[Any]:
        """It is made on first use, since secure aggregation must know who was asked."""
        round = self._state.current_round
        return self._pipeline.rule.aggregator(self._state.pipeline, round.number, round.client_weights)

    @cached_property
    def _total(self) -> Any:
        return self.aggregator.zero()

    def merge(self, total: Any) -> None:
        """Take in what the workers have added up."""
        self._total = self.aggregator.merge(self._total, total)

    def add(self, client: int, update: Array, weight: float | Array) -> None:
        if isinstance(weight, np.ndarray):
            self._add_by_element(update, weight)
            return
        self._total = self.aggregator.accumulate(self._total, client, update, weight)
        self._whole_weight += weight
        self.weight += weight

    def result(self, total_weight: float | None) -> Array:
        self.aggregate = read_only(self._mean_by_element() if self._by_element else self.aggregator.report(self._total))
        self.was_asked_for = True
        if not total_weight:
            return self.aggregate
        if self._by_element:
            return (self.aggregate * (self._weights_by_element() / total_weight)).astype(np.float32)
        return self.aggregate * (self.weight / total_weight)

    def _add_by_element(self, update: Array, weight: Array) -> None:
        if not self._pipeline.takes_the_plain_mean:
            raise InputError(
                "server.add: a weight for each element needs the plain mean, which a robust, secure or private "
                "aggregation is not. Give one number, or remove that option."
            )
        if weight.shape != update.shape or (weight < 0).any():
            raise InputError(f"server.add: give a weight of at least 0 for each of the {update.size:,} elements.")
        total, weights = self._by_element or (np.zeros(update.shape), np.zeros(update.shape))
        # An element without a weight counts for nothing, whatever it holds.
        total += np.where(weight > 0, weight * update, 0)
        weights += weight
        self._by_element = total, weights
        self.weight += float(weight.mean())

    def _weights_by_element(self) -> Array:
        assert self._by_element
        return self._by_element[1] + self._whole_weight

    def _mean_by_element(self) -> Array:
        """Each element's weighted mean. One that no update had a weight for does not change."""
        assert self._by_element
        total = self._by_element[0]
        if self._whole_weight:
            total = total + self._whole_weight * self.aggregator.report(self._total)
        weights = self._weights_by_element()
        if not weights.any():
            raise NothingToReport("the updates have no weight")
        return np.divide(total, weights, out=np.zeros_like(total), where=weights > 0).astype(np.float32)
