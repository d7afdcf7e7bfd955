"""Dense layers with ReLU between them, for a whole cohort at once, with the backward pass written out."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedloom.models.linear import Linear
from fedloom.models.mlp import Mlp
from fedloom.training.batches import Block
from fedloom.training.optimizers import StackedOptimizer
from fedloom.training.protocol import Problem
from fedloom.training.stacked import StackedTrainer


def dense_layers(module: nn.Module, input_rank: int) -> list[nn.Linear]:
    """The module's layers if it is such a stack over the flattened input and nothing more; else none."""
    if type(module) is Mlp:
        layers, is_flat = list(module.layers), True
    else:
        parts = list(module) if type(module) is nn.Sequential else [module]
        flattens = (
            bool(parts) and type(parts[0]) is nn.Flatten and (parts[0].start_dim, parts[0].end_dim) == (1, -1)
        )
        parts = parts[flattens:]
        if len(parts) % 2 == 0 or any(type(part) is not nn.ReLU for part in parts[1::2]):
            return []
        layers, is_flat = parts[::2], flattens or input_rank == 1 or type(parts[0]) is Linear
    linear = [layer for layer in layers if type(layer) is nn.Linear or type(layer) is Linear]
    return linear if is_flat and linear == layers else []


class DenseTrainer(StackedTrainer):
    name = "cohort"

    def __init__(self, problem: Problem, layers: list[nn.Linear]) -> None:
        super().__init__(problem)
        names = {parameter: name for name, parameter in problem.module.named_parameters()}
        self.names = [(names[layer.weight], names.get(layer.bias)) for layer in layers]

    @torch.inference_mode()
    def take_steps(self, block: Block, optimizer: StackedOptimizer) -> Tensor:
        clients, real = block.clients, block.real_rows()
        layers, sinks = (self._layers(rows[:clients]) for rows in (optimizer.weights, optimizer.sink))
        shares = (real / real.sum(2, keepdim=True) * optimizer.scale[:clients, :, None])[..., None]
        regression = self.problem.spec.task == "regression"
        outputs = layers[-1].weight.shape[1]
        if regression:
            wanted, shares = block.y.view(*real.shape, outputs), shares * (2 / outputs)
        else:
            wanted = real.new_zeros(*real.shape, outputs).scatter_(3, block.y[..., None], 1)

        results = []
        batches = (each.unbind(1) for each in (block.x.view(*real.shape, -1), wanted, shares))
        for x, target, share in zip(*batches, strict=True):
            inputs = [x]
            for layer in layers[:-1]:
                inputs.append(layer.forward(inputs[-1]).relu_())
            results.append(result := layers[-1].forward(inputs[-1]))
            errors = [((result if regression else result.softmax(2)) - target).mul_(share)]
            for layer, hidden in zip(layers[:0:-1], inputs[:0:-1], strict=True):
                errors.append(torch.ops.aten.threshold_backward(errors[-1].bmm(layer.weight), hidden, 0))
            optimizer.open(clients)
            for sink, given, error in zip(sinks, inputs, reversed(errors), strict=True):
                sink.add_gradient(given, error)
            optimizer.close(clients)

        found = torch.stack(results, 1)
        if regression:
            losses = (found - wanted).square_().mean(3)
        else:
            losses = functional.cross_entropy(found.flatten(0, 2), block.y.flatten(), reduction="none")
        return (losses.view_as(real) * real).sum((1, 2))

    def _layers(self, rows: Tensor) -> list["_Layer"]:
        views = self.parameters(rows)
        return [_Layer(views[weight], views[bias] if bias else None) for weight, bias in self.names]


class _Layer:
    """One layer of every client. Activations are [clients, rows, width]."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.transposed = weight, weight.mT
        self.bias = None if bias is None else bias[:, None]

    def forward(self, x: Tensor) -> Tensor:
        return x.bmm(self.transposed) if self.bias is None else self.bias.baddbmm(x, self.transposed)

    def add_gradient(self, x: Tensor, error: Tensor) -> None:
        self.weight.baddbmm_(error.mT, x)
        if self.bias is not None:
            self.bias.add_(error.sum(1, keepdim=True))
