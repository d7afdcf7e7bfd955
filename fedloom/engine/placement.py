"""Where the global model lives, and so how it is trained, stepped, scored and exported."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch

from fedloom.data.shards import Shards
from fedloom.engine.clock import Clock
from fedloom.engine.cohorts import Cohorts
from fedloom.engine.evaluation import Evaluation, Evaluator
from fedloom.engine.executor import Executor
from fedloom.engine.server import Server
from fedloom.engine.state import RunState, Task
from fedloom.engine.work import Receipt
from fedloom.engine.workshop import Workshop
from fedloom.numeric import Array
from fedloom.options.experiment import Experiment
from fedloom.store import Store
from fedloom.strategies.base import Assignment, Strategy
from fedloom.strategies.schedules import InRounds
from fedloom.training.initial import check_fit, initial_module
from fedloom.training.isolation import isolated


class Placement:
    """The model lives with the driver, in the run's state, and travels whole."""

    def __init__(self, workshop: Workshop, strategy: Strategy, executor: Executor) -> None:
        self.workshop, self.strategy = workshop, strategy
        shared = executor.share(workshop)
        self.cohorts = Cohorts(workshop, shared, executor)
        self.evaluator = Evaluator(workshop, shared, executor)
        only_adds = type(strategy).on_upload is Strategy.on_upload
        self.workers_add = only_adds and isinstance(strategy.schedule, InRounds)

    def start(self, checkpoint: Store | None) -> tuple[Array, Array]:
        """Called before the first round or on resuming; returns the initial weights and buffers."""
        problem = self.workshop.problem
        check_fit(problem, self.workshop.shards)
        return problem.layout.read(problem.module)

    def traffic(self, client: int, asked: int) -> tuple[int, int]:
        return self.strategy.traffic(client, *self.workshop.pipeline.traffic(asked))

    def receipt(self, task: Task, clock: Clock, expected: Callable[[], list[Task]]) -> Receipt:
        if self.workers_add:
            return self.cohorts.summed_receipt(task, clock.round, expected)
        return self.cohorts.receipt(task, clock.state, expected)

    def end_round(self, server: Server, clock: Clock) -> None:
        """Called unless the round had too few usable uploads."""
        self.strategy.on_round_end(server)

    def evaluate(self, server: Server) -> Evaluation:
        common = self.evaluator.evaluate(Assignment(server.weights, server.buffers))
        if (models := self.strategy.own_models(server)) is None:
            return common
        own = self.evaluator.evaluate_own(models)
        headline, prefix, other = (
            (own, "averaged", common) if self.strategy.leads_with_own_models else (common, "peers", own)
        )
        metrics = headline.metrics | {f"{prefix}_{name}": value for name, value in other.metrics.items()}
        return Evaluation(metrics, own.client_accuracy)

    def metrics(self, server: Server) -> dict[str, float]:
        return self.strategy.metrics(server)

    def save(self, checkpoint: Store) -> None:
        """Add to a checkpoint what the run's state does not hold."""

    def state_dict(self, state: RunState) -> dict[str, torch.Tensor]:
        problem = self.workshop.problem
        with isolated(problem.device):
            problem.layout.write(problem.module, state.weights, state.buffers)
            return {name: each.cpu().contiguous().clone() for name, each in problem.module.state_dict().items()}

    def export(self, state: RunState, file: Path) -> str:
        """Write the weights as safetensors, and return their hash."""
        weights = self.state_dict(state)
        safetensors.torch.save_file(weights, file)
        return weights_sha256(weights)

    def close(self) -> None:
        """Free what the workers hold."""


def place(options: Experiment, shards: Shards, strategy: Strategy, executor: Executor, device: str) -> Placement:
    return Placement(Workshop.of(options, shards, initial_module(options, shards), device), strategy, executor)


def weights_sha256(weights: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
