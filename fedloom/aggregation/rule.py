"""The last stage: what makes one vector of a round's updates."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedloom.aggregation.primitive import Aggregator, Mean, Sum
from fedloom.aggregation.stage import Stage, State


class Rule(Stage, ABC):
    @abstractmethod
    def aggregator(self, state: State, round: int, asked: Mapping[int, float]) -> Aggregator[Any]:
        """For one round, whose clients so far have these weights. It may travel to the workers."""

    def traffic(self, asked: int, down: int, up: int) -> tuple[int, int]:
        """One of `asked` clients' bytes, given those of the weights down and the update up."""
        return down, up


class Summing(Rule):
    """A weighted mean, whose sum central privacy may take over."""

    @abstractmethod
    def sum(self, round: int, asked: Mapping[int, float]) -> Aggregator[Any]: ...

    def aggregator(self, state: State, round: int, asked: Mapping[int, float]) -> Aggregator[Any]:
        return Mean(self.sum(round, asked))


@dataclass
class PlainSum(Summing):
    size: int

    def sum(self, round: int, asked: Mapping[int, float]) -> Aggregator[Any]:
        return Sum(self.size)
