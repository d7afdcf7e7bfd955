"""The lower baseline: each client trains alone, and nothing travels."""

from collections.abc import Iterator
from typing import Literal

from fedloom.algorithms.server.base import Strategy
from fedloom.algorithms.server.options import (
    COUNTS_CLIENTS_ALIKE,
    HAS_NO_SERVER,
    NO_SERVER_STEP,
    NOTHING_TRAVELS,
    SENDS_NOTHING,
    ParticipantOptions,
)
from fedloom.algorithms.server.peers import Peers
from fedloom.core.options import Unused


class LocalOptions(ParticipantOptions):
    """Each client trains alone: the lower baseline."""

    type: Literal["Local"] = "Local"

    traits = ("own models",)
    conflicts = (SENDS_NOTHING, *HAS_NO_SERVER)

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        yield from (NOTHING_TRAVELS, NO_SERVER_STEP, COUNTS_CLIENTS_ALIKE)

    def build(self) -> Strategy:
        return Local(self)


class Local(Peers):
    """The strategy of peers that never exchange anything."""

    leads_with_own_models = True

    def traffic(self, client: int, down: int, up: int) -> tuple[int, int]:
        return 0, 0
