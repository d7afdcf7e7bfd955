"""The upper baseline: one client holds all the data, and nothing travels."""

from collections.abc import Iterator
from typing import Literal

from fedloom.algorithms.server.base import POOLED_DATA, REGULAR_ROUNDS, Strategy
from fedloom.algorithms.server.options import NOTHING_TRAVELS, SENDS_NOTHING, StrategyOptions
from fedloom.algorithms.server.schedules import InRounds
from fedloom.core.options import Unused


class CentralizedOptions(StrategyOptions):
    """One client with all the data: the upper baseline."""

    type: Literal["Centralized"] = "Centralized"

    traits = (POOLED_DATA,)
    conflicts = (SENDS_NOTHING,)

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        yield NOTHING_TRAVELS
        yield Unused(
            ("aggregation.weighting", "devices.delays", "devices.dropout_rate", "devices.partial_work"),
            "one reliable client holds all the data",
        )

    def build(self) -> Strategy:
        return Centralized()


class Centralized(Strategy):
    """The strategy that has one client train on all the rows, and counts no traffic."""

    schedule = InRounds(fraction=1.0)
    traits = (REGULAR_ROUNDS, POOLED_DATA)

    def traffic(self, client: int, down: int, up: int) -> tuple[int, int]:
        return 0, 0
