"""The clients' training under the sharded store, as the driver starts it and collects it."""

from collections.abc import Callable, Sequence
from typing import Any

from fedloom.core.executor import Executor, Handle
from fedloom.core.messages import ClientResult, ClientTask
from fedloom.core.numeric import Array
from fedloom.model_stores.base import RoundSum, Training
from fedloom.model_stores.cohorts import plan_cohorts
from fedloom.model_stores.sharded.remote import RemoteShards
from fedloom.model_stores.sharded.work import RowResults, ShardedContext, train_on_rows

# Each call costs two more for every shard, so the cohorts of a large round share them.
_MOST_TRAINING_CALLS = 8


class ShardedTraining(Training):
    """Looks up the tasks' rows, trains them, and pushes their updates to the shards."""

    def __init__(
        self, context: ShardedContext, executor: Executor, shared_context: Handle[Any], shards: RemoteShards
    ) -> None:
        self._context = context
        self._executor = executor
        self._shared_context = shared_context
        self._shards = shards
        self._results: dict[int, ClientResult] = {}

    def has_started(self, task: ClientTask) -> bool:
        return task.client in self._results

    def start(self, tasks: Sequence[ClientTask], into: RoundSum | None) -> None:
        assert into  # A strategy that reads each update was refused.
        submit = self._executor.submit
        cohorts = plan_cohorts(self._context, tasks)
        calls = min(len(cohorts), _MOST_TRAINING_CALLS)
        trained = []
        for share in (cohorts[first::calls] for first in range(calls)):
            x = self._context.inputs_of([task.client for cohort in share for task in cohort.tasks])
            trained.append(self.submit(train_on_rows, x, cohorts=share))
        results = [submit(RowResults.get_results, each) for each in trained]
        self._shards.push(lambda shard: [submit(RowResults.get_push, each, shard=shard) for each in trained])
        for each in results:
            self._results |= each.result()

    def result(self, task: ClientTask, is_early: bool = False) -> ClientResult:
        return self._results[task.client]

    def forget(self, task: ClientTask) -> None:
        self._results.pop(task.client, None)

    def submit(self, work: Callable[..., Any], x: Array, **arguments: Any) -> Handle[Any]:
        """Start `work` on a worker, with the rows that the inputs `x` use."""
        ids = self._context.architecture.rows_used(x)
        return self._executor.submit(work, self._shared_context, *self._shards.lookup(ids), ids=ids, **arguments)
