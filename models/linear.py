"""Logistic or linear regression."""

from torch import Tensor, nn


class Linear(nn.Linear):
    """One dense layer over the flattened input."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))
