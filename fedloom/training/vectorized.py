"""Any module and loss that `torch.func.vmap` can run, for a whole cohort at once."""

import numpy as np
import torch
from torch import Tensor

from fedloom.training.batches import Block
from fedloom.training.optimizers import StackedOptimizer
from fedloom.training.protocol import Problem
from fedloom.training.stacked import StackedTrainer


class VmapTrainer(StackedTrainer):
    """A module or a loss may mix a batch's rows, so padding is never shown to them: clients whose
    batches have the same length go together."""

    name = "vmap"

    def take_steps(self, block: Block, optimizer: StackedOptimizer) -> Tensor:
        self.problem.module.train()
        weights, scale = optimizer.weights[: block.clients], optimizer.scale[: block.clients]
        gradient = torch.empty_like(weights)
        loss_sums = weights.new_zeros(block.clients)
        for step, lengths in enumerate(block.lengths.T):
            for length in np.unique(lengths).tolist():
                (found,) = np.nonzero(lengths == length)
                group = slice(None) if len(found) == block.clients else torch.as_tensor(found)
                batch = group, step, slice(length)
                losses, parts = gradients(
                    self.problem, self.parameters(weights[group]), block.x[batch], block.y[batch]
                )
                loss_sums[group] += losses * length
                for view, part in zip(self.parameters(gradient).values(), parts, strict=True):
                    view[group] = part
            optimizer.open(block.clients)
            optimizer.sink[: block.clients].addcmul_(gradient, scale)
            optimizer.close(block.clients)
        return loss_sums


def gradients(
    problem: Problem, parameters: dict[str, Tensor], x: Tensor, y: Tensor
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Each client's loss on its batch, and the gradient of that. All have a leading axis of clients."""

    def loss(parameters: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return problem.loss(torch.func.functional_call(problem.module, parameters, (x,)), y)

    leaves = {name: each.detach().requires_grad_() for name, each in parameters.items()}
    losses = torch.vmap(loss)(leaves, x, y)
    return losses.detach(), torch.autograd.grad(losses.sum(), list(leaves.values()))
