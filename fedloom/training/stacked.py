"""Training a cohort in step, on weights stacked a row per client. A subclass supplies the gradients."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedloom.training.batches import Block, DeviceRows, blocks
from fedloom.training.optimizers import StackedOptimizer, stacked_optimizer
from fedloom.training.protocol import Job, Problem, Trained

_ROWS_PER_BLOCK = 128
_HARMLESS_PADDING = 128
_NUMBERS_PER_BATCH = 2**24


class StackedTrainer(ABC):
    name: str

    def __init__(self, problem: Problem) -> None:
        self.problem, self.rows = problem, DeviceRows(problem.device)
        # On a CPU the cohort's weights should stay in cache. A GPU wants all the work it can get.
        weights, most = (2**20, 64) if problem.device.type == "cpu" else (2**27, 1024)
        self.cohort_size = min(max(weights // problem.layout.size, 1), most)

    @abstractmethod
    def take_steps(self, block: Block, optimizer: StackedOptimizer) -> Tensor:
        """Train on the block, and return each of its clients' loss, summed over rows."""

    def train(self, jobs: Sequence[Job]) -> list[Trained]:
        return [trained for pack in self._packs(jobs) for trained in self._train_together(pack)]

    def _packs(self, jobs: Sequence[Job]) -> Iterator[list[Job]]:
        """The whole cohort, unless its batches are so large that padding or memory would matter."""
        batch, row = self.problem.options.batch, math.prod(self.problem.spec.input_shape)
        pack: list[Job] = []
        for job in jobs:
            width = batch(len(pack[0].y)) if pack else 0
            padding = width - batch(len(job.y))
            if padding > max(width // 2, _HARMLESS_PADDING) or len(pack) * width * row > _NUMBERS_PER_BATCH:
                yield pack
                pack = []
            pack.append(job)
        if pack:
            yield pack

    def _train_together(self, jobs: Sequence[Job]) -> Iterator[Trained]:
        problem, options = self.problem, self.problem.options
        optimizer = stacked_optimizer(problem, jobs)
        loss_sums = torch.zeros(len(jobs), dtype=torch.float64, device=problem.device)
        x = self.rows.joined([job.x for job in jobs])
        for block in blocks(problem, jobs, x, _ROWS_PER_BLOCK):
            loss_sums[: block.clients] += self.take_steps(block, optimizer)

        results = zip(jobs, optimizer.weights.cpu().numpy(), loss_sums.tolist(), strict=True)
        for client, (job, weights, loss_sum) in enumerate(results):
            state = optimizer.saved_state(client) if options.keep_state else {}
            yield Trained(weights - job.weights, job.buffers, loss_sum / (len(job.y) * options.epochs), state)
