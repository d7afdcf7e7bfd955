"""FedAvg: McMahan et al. 2017, "Communication-Efficient Learning of Deep Networks from Decentralized Data".

replied:  w ← Σ n_k w_k / Σ n_k
all:      w ← w + Σ p_k Δ_k
"""

from typing import Literal

from fedloom.algorithms.server.base import REGULAR_ROUNDS, Strategy
from fedloom.algorithms.server.options import AveragingOptions


class FedAvgOptions(AveragingOptions):
    """Synchronous rounds; the model becomes the mean of the replies (McMahan et al. 2017)."""

    type: Literal["FedAvg"] = "FedAvg"

    traits = ("steps by the mean", "runs on shards")

    def build(self) -> Strategy:
        return self.apply_to(FedAvg())


class FedAvg(Strategy):
    """The server that steps by the mean update, as the default hooks do."""

    traits = (REGULAR_ROUNDS, *FedAvgOptions.traits)
