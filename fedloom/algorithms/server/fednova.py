"""FedNova: Wang et al. 2020, "Tackling the Objective Inconsistency Problem in Heterogeneous Federated Optimization".

w ← w + (Σ p_k a_k) Σ p_k Δ_k / a_k

Δ_k is −η times a weighted sum of the client's gradients, and a_k is the total of those weights. Under plain SGD that
is its number of steps τ. With momentum ρ it is (τ − ρ (1 − ρ^τ) / (1 − ρ)) / (1 − ρ).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from fedloom.algorithms.server.base import Strategy
from fedloom.algorithms.server.options import BuiltInStrategy, DeadlineOptions
from fedloom.core.options import Conflict
from fedloom.training.options import Sgd, TrainOptions

if TYPE_CHECKING:
    from fedloom.algorithms.server.server import Server
    from fedloom.algorithms.server.upload import Upload


class FedNovaOptions(DeadlineOptions):
    """Each update is divided by its local steps, so that no client pulls harder for taking more (Wang et al. 2020)."""

    type: Literal["FedNova"] = "FedNova"

    conflicts = (
        Conflict("type", ("secure aggregation",), "the server rescales each update, so it must see each"),
        Conflict(
            "type",
            ("adaptive optimizer", "train.keep_state"),
            "it needs an update that is a known sum of this task's gradients",
        ),
    )

    def build(self) -> Strategy:
        return FedNova(self)


class FedNova(BuiltInStrategy):
    """The server that divides each update by its effective steps, and multiplies the mean by their mean."""

    def on_upload(self, server: Server, upload: Upload) -> None:
        steps = _effective_steps(upload, server.train_options)
        server.add(upload, scale=1 / steps)
        server.sums["steps"] += upload.weight * steps

    def on_round_end(self, server: Server) -> None:
        mean_per_step = server.aggregate()
        mean_steps = server.sums["steps"] / server.added_weight
        server.step(mean_per_step * mean_steps)


def _effective_steps(upload: Upload, train: TrainOptions) -> float:
    """The paper's a_k: how far, in learning rates, the client's optimizer would go if every gradient were 1."""
    sgd = train.optimizer
    assert isinstance(sgd, Sgd)  # Any other was refused on loading.
    distance = 0.0
    velocity = 0.0
    for _ in range(upload.steps):
        gradient = 1 - train.proximal_mu * upload.learning_rate * distance
        velocity = sgd.momentum * velocity + gradient
        distance += gradient + sgd.momentum * velocity if sgd.nesterov else velocity
    return distance
