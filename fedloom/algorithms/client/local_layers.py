"""The methods that train as usual, and keep some layers on each client.

FedPer: Arivazhagan et al. 2019, "Federated Learning with Personalization Layers".
LG-FedAvg: Liang et al. 2020, "Think Locally, Act Globally".
FedBN: Li et al. 2021, "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization".
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from fedloom.algorithms.client.base import ON_THE_DENSE_STORE, Method
from fedloom.core.errors import InputError

if TYPE_CHECKING:
    from torch import nn


class FedPer(Method):
    """Each client keeps its own head (Arivazhagan et al. 2019)."""

    type: Literal["FedPer"] = "FedPer"

    traits = ("reads the head",)
    conflicts = (ON_THE_DENSE_STORE,)

    def local_names(self, model: nn.Module, head: frozenset[str]) -> Iterable[str]:
        body_of(model, head, self.type)
        return head


class LGFedAvg(Method):
    """Each client keeps its own body, and only the head is shared (Liang et al. 2020)."""

    type: Literal["LGFedAvg"] = "LGFedAvg"

    traits = ("reads the head",)
    conflicts = (ON_THE_DENSE_STORE,)

    def local_names(self, model: nn.Module, head: frozenset[str]) -> Iterable[str]:
        buffers = [name for name, _ in model.named_buffers() if name not in head]
        return [*body_of(model, head, self.type), *buffers]


class FedBN(Method):
    """Each client keeps its own normalization layers, with their statistics (Li et al. 2021)."""

    type: Literal["FedBN"] = "FedBN"

    conflicts = (ON_THE_DENSE_STORE,)

    def local_names(self, model: nn.Module, head: frozenset[str]) -> Iterable[str]:
        from torch import nn

        norms = nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm
        names = [name for name, part in model.named_modules() if isinstance(part, norms) and part.state_dict()]
        if names:
            return names
        raise InputError(
            "client: FedBN keeps normalization layers local, and the model has none. Add some, or use model.local."
        )


def body_of(model: nn.Module, head: frozenset[str], method: str) -> list[str]:
    """The names of the trainable parameters outside the head. There must be some."""
    body = [name for name, each in model.named_parameters() if each.requires_grad and name not in head]
    if body:
        return body
    raise InputError(
        f"client: {method} needs a body and a head, but all that the model trains is its head. Add a layer."
    )
