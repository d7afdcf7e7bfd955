"""FedExP: Jhunjhunwala et al. 2023, "FedExP: Speeding Up Federated Averaging via Extrapolation".

D = Σ p_k Δ_k over m uploads;   w ← w + max(1, Σ p_k ‖Δ_k‖² / (2 (‖D‖² + m ε))) D
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from fedloom.algorithms.server.base import Strategy
from fedloom.algorithms.server.options import READS_EACH_NORM, BuiltInStrategy, DeadlineOptions
from fedloom.core.numeric import l2_norm

if TYPE_CHECKING:
    from fedloom.algorithms.server.server import Server
    from fedloom.algorithms.server.upload import Upload


class FedExpOptions(DeadlineOptions):
    """The more the updates disagree, the further the server steps along their mean (Jhunjhunwala et al. 2023)."""

    type: Literal["FedExP"] = "FedExP"
    epsilon: float = Field(0.001, gt=0, description="ε: it bounds the step where the mean is near zero.")

    conflicts = READS_EACH_NORM

    def build(self) -> Strategy:
        return FedExp(self)


class FedExp(BuiltInStrategy):
    """The server that lengthens its step by how much the updates disagree."""

    options: FedExpOptions
    extrapolation = 1.0

    def on_upload(self, server: Server, upload: Upload) -> None:
        server.add(upload)
        server.sums["squares"] += upload.weight * l2_norm(upload.delta) ** 2

    def on_round_end(self, server: Server) -> None:
        mean = server.aggregate()
        mean_square = server.sums["squares"] / server.added_weight
        margin = server.added_uploads * self.options.epsilon
        self.extrapolation = max(1.0, mean_square / (2 * (l2_norm(mean) ** 2 + margin)))
        server.step(self.extrapolation * mean)

    def metrics(self, server: Server) -> dict[str, float]:
        return {"extrapolation": self.extrapolation}
