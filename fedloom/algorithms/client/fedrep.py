"""FedRep: Collins et al. 2021, "Exploiting Shared Representations for Personalized Federated Learning".

The head is local. A client trains it alone, and then the body alone.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from fedloom.algorithms.client.base import Method
from fedloom.algorithms.client.local_layers import body_of

if TYPE_CHECKING:
    from torch import nn

    from fedloom.training.local_task import LocalTask
    from fedloom.training.weights import Weights


class FedRep(Method):
    """Each client fits its own head, and then trains the shared body under it (Collins et al. 2021)."""

    type: Literal["FedRep"] = "FedRep"
    head_epochs: int = Field(5, ge=1, description="Epochs on the head alone, before the body's.")

    traits = ("reads the head",)

    def local_names(self, model: nn.Module, head: frozenset[str]) -> Iterable[str]:
        body_of(model, head, self.type)
        return head

    def train(self, task: LocalTask) -> Weights:
        with_head = task.fit(task.weights, only=task.head, epochs=self.head_epochs, personal=True)
        return task.fit(with_head, only=with_head.keys() - task.head)
