"""FedBuff: Nguyen et al. 2022, "Federated Learning with Buffered Asynchronous Aggregation".

when the buffer is full:  w ← w + Σ s(τ_k) Δ_k / buffer_size
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from fedloom.algorithms.server.base import Strategy
from fedloom.algorithms.server.options import (
    HAS_NO_WEIGHTS,
    WAITS_FOR_NO_ROUND,
    BuiltInStrategy,
    ParticipantOptions,
    SelectingOptions,
    Staleness,
)
from fedloom.algorithms.server.schedules import Always
from fedloom.core.options import Conflict, Unused

if TYPE_CHECKING:
    from fedloom.algorithms.server.server import Server
    from fedloom.algorithms.server.upload import Upload


class FedBuffOptions(SelectingOptions, ParticipantOptions):
    """Clients are kept busy, and the model steps whenever a buffer of uploads is full (Nguyen et al. 2022)."""

    type: Literal["FedBuff"] = "FedBuff"
    concurrency: int = Field(10, ge=1, description="How many clients are kept busy.")
    buffer_size: int = Field(10, ge=1, description="Uploads per step.")
    staleness: Staleness = Field(Staleness(), description="How an old upload is discounted.")

    conflicts = (Conflict("type", ("secure aggregation",), "masks cancel only among clients that were asked together"),)

    def schedule(self) -> Always:
        return Always(self.concurrency, self.buffer_size, min_participants=self.min_participants)

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        yield from (HAS_NO_WEIGHTS, WAITS_FOR_NO_ROUND)
        if self.concurrency == 1:
            yield Unused((".staleness",), "with one client at work, no upload is stale")

    def build(self) -> Strategy:
        return FedBuff(self)


class FedBuff(BuiltInStrategy):
    """The server that steps by the plain mean of a buffer of updates, each discounted by its age."""

    options: FedBuffOptions

    def weight(self, server: Server, client: int) -> float:
        return 1.0

    def on_upload(self, server: Server, upload: Upload) -> None:
        server.add(upload, scale=self.options.staleness.discount(upload.staleness))
