"""FedGen's generator (Zhu et al. 2021)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_NOISE = 32
_HIDDEN = 256


class FeatureGenerator(nn.Module):
    """A network that makes features from a label and noise, through one hidden layer with BatchNorm."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.classes = classes
        self.hidden = nn.Linear(_NOISE + classes, _HIDDEN)
        self.norm = nn.BatchNorm1d(_HIDDEN)
        self.output = nn.Linear(_HIDDEN, width)

    @property
    def device(self) -> torch.device:
        return self.hidden.weight.device

    def draw_noise(self, rows: int) -> Tensor:
        return torch.randn(rows, _NOISE, device=self.device)

    def forward(self, labels: Tensor, noise: Tensor | None = None) -> Tensor:
        noise = self.draw_noise(len(labels)) if noise is None else noise
        inputs = torch.cat([noise, functional.one_hot(labels, self.classes)], dim=1)
        features: Tensor = self.output(self.norm(self.hidden(inputs)).relu())
        return features
