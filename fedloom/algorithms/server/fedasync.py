"""FedAsync: Xie et al. 2019, "Asynchronous Federated Optimization".

on each upload:  w ← (1 − α s(τ)) w + α s(τ) w_k
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from fedloom.algorithms.server.base import Strategy
from fedloom.algorithms.server.options import (
    HAS_NO_WEIGHTS,
    STEPS_PER_UPLOAD,
    WAITS_FOR_NO_ROUND,
    BuiltInStrategy,
    ParticipantOptions,
    SelectingOptions,
    Staleness,
)
from fedloom.algorithms.server.schedules import OnTick
from fedloom.core.options import Unused

if TYPE_CHECKING:
    from fedloom.algorithms.server.server import Server
    from fedloom.algorithms.server.upload import Upload


class FedAsyncOptions(SelectingOptions, ParticipantOptions):
    """Each upload is mixed into the model as it arrives (Xie et al. 2019)."""

    type: Literal["FedAsync"] = "FedAsync"
    epoch_delay_ms: float = Field(100.0, gt=0, description="One free client is sent work this often.")
    alpha: float = Field(0.6, gt=0, lt=1, description="α: a fresh upload's share of the new model.")
    staleness: Staleness = Field(Staleness(), description="How an old upload is discounted.")

    conflicts = (STEPS_PER_UPLOAD,)

    def schedule(self) -> OnTick:
        return OnTick(self.epoch_delay_ms, min_participants=self.min_participants)

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        yield from (HAS_NO_WEIGHTS, WAITS_FOR_NO_ROUND)

    def build(self) -> Strategy:
        return FedAsync(self)


class FedAsync(BuiltInStrategy):
    """The server that mixes each client's model into its own as it arrives."""

    options: FedAsyncOptions

    def on_upload(self, server: Server, upload: Upload) -> None:
        share = self.options.alpha * self.options.staleness.discount(upload.staleness)
        self.buffer_share = share
        server.step(share * (upload.weights - server.weights))
