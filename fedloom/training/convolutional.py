"""The built-in CNN on a CPU: the cohort trainer's dense layers, behind faster convolutions."""

import torch
from torch import Tensor
from torch.nn import functional

from fedloom.models.cnn import Cnn
from fedloom.training.batches import Block
from fedloom.training.dense import DenseTrainer
from fedloom.training.layers import Dense, Layer
from fedloom.training.optimizers import StackedOptimizer
from fedloom.training.protocol import Problem
from fedloom.training.spectral import SpectralConvolution

LARGEST_SIDE = 96
"""On larger images the transforms cost what the spectra save."""

_NAMES = ("conv1.weight", "conv1.bias", "conv2.weight", "conv2.bias")


class CnnTrainer(DenseTrainer):
    def __init__(self, problem: Problem, module: Cnn) -> None:
        super().__init__(problem, [module.dense, module.output])
        _, height, width = problem.spec.input_shape
        self.convolve = SpectralConvolution(height // 2, width // 2)

    def layers(self, block: Block, optimizer: StackedOptimizer) -> tuple[Layer, list[Dense]]:
        own, sink = (self.problem.layout.views(rows[: block.clients]) for rows in (optimizer.weights, optimizer.sink))
        convolutions = _Convolutions(self, [own[name] for name in _NAMES], [sink[name] for name in _NAMES])
        return convolutions, self.dense(block, optimizer)

    def features(self, x: Tensor, first: Tensor, first_bias: Tensor, second: Tensor, second_bias: Tensor) -> Tensor:
        """One client's `Cnn.features` before its last ReLU, on images held as [height, width, rows, channels]."""
        padded = functional.pad(x.view(-1, *self.problem.spec.input_shape), (2, 2, 2, 2)).permute(2, 3, 0, 1)
        patches = padded.unfold(0, 5, 1).unfold(1, 5, 1).flatten(3)
        # A bias commutes with pooling, as ReLU does.
        hidden = (_pool(patches @ first.flatten(1).T) + first_bias).relu_()
        return (_pool(self.convolve(hidden, second)) + second_bias).permute(2, 3, 0, 1).flatten(1)


class _Convolutions:
    """Both convolutions as one layer, which autograd differentiates a client at a time."""

    def __init__(self, trainer: CnnTrainer, own: list[Tensor], sink: list[Tensor]) -> None:
        self.features, self.own, self.sink = trainer.features, own, sink

    def forward(self, x: Tensor) -> Tensor:
        # Copies, since the optimizer may move the weights before their gradient is asked for.
        with torch.inference_mode(False):
            self.leaves = [[each[client].clone().requires_grad_() for each in self.own] for client in range(len(x))]
            self.outputs = [self.features(rows, *leaves) for rows, leaves in zip(x, self.leaves, strict=True)]
        return torch.stack(self.outputs)

    def add_gradient(self, x: Tensor, error: Tensor) -> None:
        for client, (output, leaves) in enumerate(zip(self.outputs, self.leaves, strict=True)):
            for sink, gradient in zip(self.sink, torch.autograd.grad(output, leaves, error[client]), strict=True):
                sink[client] += gradient


def _pool(x: Tensor) -> Tensor:
    """To torch this is one channels-last image, with a channel for each row and channel."""
    pooled = functional.max_pool2d(x.flatten(2)[None].permute(0, 3, 1, 2), 2)
    return pooled.permute(0, 2, 3, 1).view(*pooled.shape[2:], *x.shape[2:])
