"""BatchedFedAsync, from M. Kjær's federer: FedAsync's discount, in rounds that end on a quorum.

on each upload:  w ← w + α (1 − α)^τ Δ_k
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from fedloom.algorithms.server.base import Strategy
from fedloom.algorithms.server.options import HAS_NO_WEIGHTS, BuiltInStrategy, QuorumOptions
from fedloom.core.options import Unused

if TYPE_CHECKING:
    from fedloom.algorithms.server.server import Server
    from fedloom.algorithms.server.upload import Upload


class BatchedFedAsyncOptions(QuorumOptions):
    """Rounds that end on a quorum; each upload adds α (1 − α)^τ of its update."""

    type: Literal["BatchedFedAsync"] = "BatchedFedAsync"
    alpha: float = Field(0.25, gt=0, lt=1, description="α: the share of a fresh update that is added.")

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        yield HAS_NO_WEIGHTS

    def build(self) -> Strategy:
        return BatchedFedAsync(self)


class BatchedFedAsync(BuiltInStrategy):
    """The server that adds each update as it arrives, discounted by its age."""

    options: BatchedFedAsyncOptions

    def on_upload(self, server: Server, upload: Upload) -> None:
        alpha = self.options.alpha
        server.step(alpha * (1 - alpha) ** upload.staleness * upload.delta)
