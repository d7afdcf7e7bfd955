"""FedCRDT, after M. Kjær's federer: an upload is filed under the round r that sent it. The coefficients are ours.

u_k = n_k (1 + τ_k)^−a        A_r = Σ u_k w_k / Σ u_k, over round r's uploads so far
after round t:  w = (1 − α)^t w_0 + Σ α (1 − α)^(t − r) A_r

A round with no upload of its own has no A_r, and counts in neither exponent.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from fedloom.algorithms.server.base import Strategy
from fedloom.algorithms.server.options import BuiltInStrategy, QuorumOptions
from fedloom.core.numeric import Array

if TYPE_CHECKING:
    from fedloom.algorithms.server.server import Server
    from fedloom.algorithms.server.upload import Upload


class FedCrdtOptions(QuorumOptions):
    """Rounds that end on a quorum; an upload is filed under the round that sent it, so order does not matter."""

    type: Literal["FedCRDT"] = "FedCRDT"
    alpha: float = Field(0.25, gt=0, le=1, description="α: the newest round's share of the model.")
    a: float = Field(0.3, ge=0, description="An upload that is τ rounds old counts (1 + τ)^−a.")

    def build(self) -> Strategy:
        return FedCrdt(self)


class FedCrdt(BuiltInStrategy):
    """The server that keeps an average for each open round, and mends the model when a late upload changes one."""

    options: FedCrdtOptions

    def __init__(self, options: FedCrdtOptions) -> None:
        super().__init__(options)
        self.buffer_share = options.alpha
        self.averages: dict[int, tuple[Array, float]] = {}
        """A_r and Σ u_k, for as long as round r has a client at work."""
        self.shares: dict[int, float] = {}
        """The coefficient of each closed round's A_r in w."""

    def on_upload(self, server: Server, upload: Upload) -> None:
        round = upload.sent_round
        weights = upload.weights
        weight = upload.weight * (1 + upload.staleness) ** -self.options.a
        average, total = self.averages.get(round, (weights, 0.0))
        change = weight / (total + weight) * (weights - average)
        self.averages[round] = average + change, total + weight
        if upload.staleness:
            server.step(self.shares[round] * change)

    def on_round_end(self, server: Server) -> None:
        alpha = self.options.alpha
        if server.round in self.averages:
            average, _ = self.averages[server.round]
            server.step(alpha * (average - server.weights))
            self.shares = {round: (1 - alpha) * share for round, share in self.shares.items()}
            self.shares[server.round] = alpha
        for round in self.averages.keys() - server.open_rounds():
            del self.averages[round]
            del self.shares[round]
