"""The upper baseline: one client holds all the data, and nothing travels."""

from fedloom.strategies.base import Strategy
from fedloom.strategies.schedules import InRounds


class Centralized(Strategy):
    schedule = InRounds(fraction=1.0)

    def traffic(self, client: int, down: int, up: int) -> tuple[int, int]:
        return 0, 0
