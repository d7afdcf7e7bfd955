"""FLTrust: Cao et al. 2021, "FLTrust: Byzantine-robust Federated Learning via Trust Bootstrapping".

The server trains on its own rows as a client does, and gets Δ₀. With the trust t_k = max(0, cos(Δ_k, Δ₀)):

w ← w + Σ t_k (‖Δ₀‖ / ‖Δ_k‖) Δ_k / Σ t_k

An upload without trust is discarded, and a round without any is skipped.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from fedloom.algorithms.server.base import SERVER_ROWS, Strategy
from fedloom.algorithms.server.options import HAS_NO_WEIGHTS, READS_EACH_NORM, AveragingOptions, BuiltInStrategy
from fedloom.core.numeric import l2_norm
from fedloom.core.options import Unused
from fedloom.training.options import ServerTrainChanges

if TYPE_CHECKING:
    from fedloom.algorithms.server.server import Server
    from fedloom.algorithms.server.upload import Upload


class FLTrustOptions(AveragingOptions):
    """An update counts as far as it agrees with the server's own, and is scaled to its length (Cao et al. 2021)."""

    type: Literal["FLTrust"] = "FLTrust"
    train: ServerTrainChanges | None = Field(
        None, title="Train", description="Where the server trains otherwise than the clients do."
    )

    traits = (SERVER_ROWS,)
    conflicts = READS_EACH_NORM

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        yield HAS_NO_WEIGHTS

    def build(self) -> Strategy:
        return self.apply_to(FLTrust(self))


class FLTrust(BuiltInStrategy):
    """The server that trains an update of its own, and weights the others by their agreement with it."""

    def weight(self, server: Server, client: int) -> float:
        return 1.0

    def on_round_start(self, server: Server) -> None:
        trained = server.fit(server.weights)
        server.sums["own update"] = trained.vector.cpu().numpy() - server.weights

    def on_upload(self, server: Server, upload: Upload) -> None:
        own = server.sums["own update"]
        agreement = np.sum(upload.delta * own, dtype=np.float64)
        if agreement > 0:
            length = l2_norm(upload.delta)
            own_length = l2_norm(own)
            server.add(upload, scale=own_length / length, weight=agreement / (length * own_length))
