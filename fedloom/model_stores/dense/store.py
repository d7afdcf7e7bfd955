"""The dense store's side on the driver.

Training is lazy: the first upload that falls due starts the training of every task in flight whose result will be used.
So the cohorts follow from the order of simulated events alone, and asynchronous strategies train many clients at once.
A client method's tasks train as soon as they are sent, since only that tells when they are due.
The cohorts of a large model start only a few ahead of the one that is due, so that their updates do not pile up.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import safetensors.torch
from torch import Tensor

from fedloom.aggregation.aggregators import FAN_IN, Aggregator, reduce_in_tree
from fedloom.aggregation.server_step import ServerOptimizer
from fedloom.core.errors import InputError
from fedloom.core.executor import Deferred, Executor, Handle
from fedloom.core.large_arrays import is_large, on_disk_if_large, spill_to_disk
from fedloom.core.messages import ClientResult, ClientTask, FlatModel
from fedloom.core.numeric import Array, read_only
from fedloom.core.state import Cohort, RunState
from fedloom.data.ragged import padded_size
from fedloom.model_stores.base import ModelStore
from fedloom.model_stores.cohorts import plan_cohorts
from fedloom.model_stores.dense.work import CohortResults, merge_results, score_rows, train_cohort, training_losses
from fedloom.model_stores.tables import EmbeddingTable
from fedloom.model_stores.worker import WorkerContext
from fedloom.training.isolation import isolated
from fedloom.training.layout import weights_sha256
from fedloom.training.scoring import Scores

# Bytes. Larger weights go to each worker once, and not with each of many cohorts.
_WORTH_SHARING = 2**20
_ROWS_PER_PART = 2500
# For a large model, each worker is given two cohorts: one running, and one queued.
_COHORTS_PER_WORKER = 2


class DenseStore(ModelStore):
    """The model lives in the run's state, on the driver, and travels whole."""

    def __init__(
        self,
        context: WorkerContext,
        state: RunState,
        executor: Executor,
        tables: Sequence[EmbeddingTable],
        sums_on_workers: bool,
    ) -> None:
        super().__init__(context, state, executor, tables)
        self._sums_on_workers = sums_on_workers
        names = [table.parameter for table in tables]
        self._optimizer = ServerOptimizer(context.options.server, context.setup.layout.shared, names)
        self._training: WeakKeyDictionary[Cohort, Handle[CohortResults]] = WeakKeyDictionary()
        self._summed: dict[int, ClientResult] = {}
        self._aggregator: Aggregator[Any] | None = None
        self._total: Any = None
        self._is_large = is_large(state.weights.nbytes)
        state.weights = on_disk_if_large(state.weights)
        context.setup.layout.free_weights(context.setup.module)

    def open_round(self) -> None:
        self._aggregator = self._total = None

    def traffic(self, client: int, asked: int) -> tuple[int, int]:
        return self.context.pipeline.traffic(asked)

    def train_client(self, task: ClientTask, expected: Callable[[], list[ClientTask]]) -> ClientResult:
        cohorts = self.state.cohorts
        if self._sums_on_workers and task.client not in cohorts:
            if task.client not in self._summed:
                self._summed = self._train_and_sum(expected())
            return self._summed.pop(task.client)
        if task.client not in cohorts:
            cohorts |= {each.client: new for new in plan_cohorts(self.context, expected()) for each in new.tasks}
        if waiting := self._cohorts_to_start(cohorts[task.client]):
            self._training.update(zip(waiting, self._start(waiting, None), strict=True))
        return self._training[cohorts.pop(task.client)].result().by_client[task.client]

    def train_now(self, tasks: Sequence[ClientTask], all_count: bool) -> list[ClientResult]:
        arriving = [task for task in tasks if not task.dropped]
        results = {}
        if self._sums_on_workers and all_count and arriving:
            self._summed = self._train_and_sum(arriving)
            results |= self._summed
        else:
            for cohort, trained in self._train_in_turn(plan_cohorts(self.context, arriving)):
                self.state.cohorts |= {task.client: cohort for task in cohort.tasks}
                self._training[cohort] = Deferred(functools.partial(_identity, trained))
                results |= trained.by_client
        # Apart from the others, whose cohorts and sums they must not change.
        for _, trained in self._train_in_turn(plan_cohorts(self.context, [task for task in tasks if task.dropped])):
            results |= trained.by_client
        return [results[task.client] for task in tasks]

    def _train_in_turn(self, cohorts: list[Cohort]) -> Iterator[tuple[Cohort, CohortResults]]:
        """Each cohort with its results. A large model's train a few at a time, and wait on disk."""
        at_once = _COHORTS_PER_WORKER * self.executor.capacity().workers if self._is_large else len(cohorts)
        for first in range(0, len(cohorts), max(at_once, 1)):
            some = cohorts[first : first + at_once]
            started = collections.deque(self._start(some, None))
            for cohort in some:
                trained = started.popleft().result()
                yield cohort, spill_to_disk(trained) if self._is_large else trained

    def add(self, client: int, update: Array, weight: float) -> None:
        aggregator = self._round_aggregator()
        self._total = aggregator.accumulate(self._total, client, update, weight)
        self.state.current_round.added_weight += weight

    def training_losses(self, tasks: Sequence[ClientTask]) -> list[float]:
        size = -(-len(tasks) // FAN_IN) or 1
        parts = [tasks[start : start + size] for start in range(0, len(tasks), size)]
        handles = [self.executor.submit_direct(training_losses, self.shared_context, tasks=part) for part in parts]
        return [loss for handle in handles for loss in handle.result()]

    def aggregate(self, total_weight: float | None) -> Array:
        round, aggregator = self.state.current_round, self._round_aggregator()
        round.aggregate = read_only(aggregator.report(self._total))
        return round.aggregate * (round.added_weight / total_weight) if total_weight else round.aggregate

    def step(self, change: Array) -> None:
        state, change = self.state, np.asarray(change, np.float32)
        if change.shape != state.weights.shape:
            raise InputError(f"The strategy stepped by shape {change.shape}; the weights have {state.weights.shape}.")
        state.weights = on_disk_if_large(self._optimizer.step(state.weights, change, state.optimizer, self.rows_used()))

    def score(self, model: FlatModel, split: str, most_parts: int, keep_outputs: bool) -> list[Handle[Scores]]:
        targets = self.context.held_out[split].y
        count = min(-(-padded_size(targets) // _ROWS_PER_PART), most_parts, len(targets))
        cuts = itertools.pairwise(np.linspace(0, len(targets), count + 1).astype(int))
        send, inputs = self.executor.submit_direct, list[Handle[Any]]([self.shared_context])
        if self._is_large and count > 1 and not self.executor.capacity().are_local:
            send, model = self.executor.submit, model._replace(weights=(weights := model.weights)[:0])
            inputs.append(self.executor.share(weights))
        start = functools.partial(send, score_rows, *inputs, model=model, split=split)
        return [start(rows=slice(*cut), keep_outputs=keep_outputs) for cut in cuts]

    def metrics(self) -> dict[str, float]:
        return super().metrics() | self._optimizer.metrics(self.state.weights)

    def state_dict(self) -> dict[str, Tensor]:
        return {name: each.clone() for name, each in self._tensors().items()}

    def export(self, file: Path) -> str:
        tensors, storages = self._tensors(), set()
        for name, each in tensors.items():
            # safetensors refuses tensors that share memory, as tied weights do.
            if (storage := each.untyped_storage()).data_ptr() in storages or storage.nbytes() != each.nbytes:
                tensors[name] = each.clone()
            storages.add(storage.data_ptr())
        safetensors.torch.save_file(tensors, file)
        return weights_sha256(tensors)

    def _tensors(self) -> dict[str, Tensor]:
        """The global model's `state_dict`, which may share memory with the module."""
        setup = self.context.setup
        with isolated(setup.device):
            model = self.context.with_local_tensors(FlatModel(self.state.weights, self.state.buffers))
            setup.layout.write(setup.module, model.weights, model.buffers)
            return {name: each.cpu().contiguous() for name, each in setup.module.state_dict().items()}

    def _round_aggregator(self) -> Aggregator[Any]:
        """This round's aggregator. It is made on first use, since secure aggregation must know who was asked."""
        if self._aggregator is None:
            round = self.state.current_round
            self._aggregator = self.context.pipeline.rule.aggregator(
                self.state.pipeline, round.number, round.client_weights
            )
            self._total = self._aggregator.zero()
        return self._aggregator

    def _cohorts_to_start(self, due: Cohort) -> list[Cohort]:
        """The cohorts that should start training, now that the result of `due` is needed."""
        if not self._is_large and due in self._training:
            return []
        cohorts = list(dict.fromkeys(self.state.cohorts.values()))
        if self._is_large:
            cohorts.sort(key=lambda each: (each is not due, min((task.due_us, task.client) for task in each.tasks)))
            del cohorts[_COHORTS_PER_WORKER * self.executor.capacity().workers :]
        return [cohort for cohort in cohorts if cohort not in self._training]

    def _train_and_sum(self, tasks: list[ClientTask]) -> dict[int, ClientResult]:
        """Train these tasks, and add their updates to the round's total by way of a tree of sums."""
        aggregator, cohorts = self._round_aggregator(), plan_cohorts(self.context, tasks)
        on_driver = self._is_large and self.executor.capacity().are_local
        results = (self._sum_on_driver if on_driver else self._sum_on_workers)(cohorts, aggregator)
        self._total = aggregator.merge(self._total, results.total)
        usable = [task for task in tasks if results.by_client[task.client].usable]
        self.state.current_round.added_weight += sum(task.weight for task in usable)
        return results.by_client

    def _sum_on_workers(self, cohorts: list[Cohort], aggregator: Aggregator[Any]) -> CohortResults:
        merge = functools.partial(self.executor.submit, merge_results, aggregator=aggregator)
        top = reduce_in_tree(self._start(cohorts, aggregator), lambda parts: merge(*parts))
        return merge_results(*(handle.result() for handle in top), aggregator=aggregator)

    def _sum_on_driver(self, cohorts: list[Cohort], aggregator: Aggregator[Any]) -> CohortResults:
        """The same tree of sums, taken leaf by leaf, so that only two totals are in memory at a time."""
        waiting, most = iter(cohorts), _COHORTS_PER_WORKER * self.executor.capacity().workers
        started, by_client = collections.deque[Handle[CohortResults]](), {}

        def leaf() -> Any:
            if more := list(itertools.islice(waiting, most - len(started))):
                started.extend(self._start(more, aggregator))
            results = started.popleft().result()
            by_client.update(results.by_client)
            return results.total

        def add_up(parts: Sequence[Callable[[], Any]]) -> Any:
            total = parts[0]()
            for part in parts[1:]:
                total = total if part is leaf else spill_to_disk(total)
                total = aggregator.merge(total, part())
            return total

        leaves = list[Callable[[], Any]]([leaf] * len(cohorts))
        total = add_up(reduce_in_tree(leaves, lambda parts: functools.partial(add_up, parts)))
        return CohortResults(by_client, total)

    def _start(self, cohorts: list[Cohort], aggregator: Aggregator[Any] | None) -> list[Handle[CohortResults]]:
        groups, inputs = [cohort.tasks for cohort in cohorts], list[Handle[Any]]([self.shared_context])
        weights = groups[0][0].weights
        is_common = all(task.weights is weights for tasks in groups for task in tasks)
        if self._is_large and self.executor.capacity().are_local:
            self.executor.deliver(self.shared_context)
            is_direct = True
        else:
            is_direct = len(groups) <= (1 if self._is_large else FAN_IN)
        if not is_direct and is_common and weights.nbytes > _WORTH_SHARING:
            inputs.append(self.executor.share(weights))
            groups = [tuple(replace(task, weights=weights[:0]) for task in tasks) for tasks in groups]
        send = self.executor.submit_direct if is_direct else self.executor.submit
        return [send(train_cohort, *inputs, tasks=tasks, aggregator=aggregator) for tasks in groups]


def _identity(results: CohortResults) -> CohortResults:
    return results
