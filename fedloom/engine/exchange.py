"""The exchange of tasks and uploads between the server and its clients, on the simulated clock."""

import functools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fedloom.aggregation.aggregators import BufferMean
from fedloom.algorithms.server.base import Upload
from fedloom.core.messages import ClientResult, ClientTask
from fedloom.core.numeric import Array, read_only
from fedloom.core.state import UploadRow
from fedloom.devices.clock import Clock
from fedloom.engine.bypass import BypassCheck
from fedloom.engine.ending import check_rejections
from fedloom.engine.hooks import Hooks
from fedloom.model_stores.base import ModelStore
from fedloom.storage.client_states import ClientStates
from fedloom.training.client import trains_its_own_way

log = logging.getLogger(__name__)

_REJECTIONS_TO_WARN_OF = 5


@dataclass
class _Usable:
    """A usable upload's data, kept until its round closes and it is known whether the strategy applied it."""

    row: int
    weight: float
    buffers: Array
    state: dict[str, Array]
    loss: float
    metrics: dict[str, float]
    is_used: bool


class Exchange:
    """Sends the tasks that the strategy's schedule asks for, and hands their uploads to the strategy."""

    def __init__(
        self, hooks: Hooks, model_store: ModelStore, clock: Clock, client_states: ClientStates, bypass: BypassCheck
    ) -> None:
        self._hooks = hooks
        self._strategy = hooks.strategy
        self._model_store = model_store
        self._clock = clock
        self._state = clock.state
        self._client_states = client_states
        self._bypass = bypass
        self._pipeline = model_store.context.pipeline
        self._train = model_store.context.options.train
        self._measures_work = trains_its_own_way(model_store.context.client)
        self._rejections = 0
        self._usable: list[_Usable] = []

    def check_schedule(self) -> None:
        """Refuse a schedule that could never end a round. A method's work counts once its first tasks have shown it."""
        self._check_schedule(share_of_work=0 if self._measures_work else 1)

    def run_round(self) -> None:
        """Send tasks and receive uploads until the schedule ends the round."""
        schedule, clock = self._strategy.schedule, self._clock
        while not schedule.is_over(clock) and not self._state.divergence:
            self._send(schedule.clients_to_send(clock))
            if not schedule.is_over(clock) and (task := clock.advance(schedule.alarm_us(clock))):
                self._receive(task)

    def close_round(self) -> None:
        """After the strategy's last hook: commit the buffers and client states of the uploads that it applied.

        If the model did not step, every upload is discarded. If the strategy called `aggregate`, the uploads that it
        never passed to `add` are discarded.
        """
        state, round, usable, self._usable = self._state, self._clock.round, self._usable, []
        buffers, loss_sum, examples = BufferMean(self._hooks.server.is_counter), 0.0, 0
        adds_up, reported = round.aggregate is not None, defaultdict(list)
        for each in usable:
            row = round.uploads[each.row]
            if not (round.server_steps and (each.is_used or not adds_up or round.added[row.client] > 0)):
                round.uploads[each.row] = row._replace(outcome="discarded")
                continue
            round.added[row.client] -= not each.is_used
            buffers.add(each.buffers, each.weight)
            if self._strategy.schedule.is_synchronous:
                self._client_states.put("client", row.client, each.state)
            for name, value in each.metrics.items():
                reported[f"client_{name}"].append(value)
            if math.isfinite(each.loss):
                size = int(self._clock.examples[row.client])
                loss_sum, examples = loss_sum + each.loss * size, examples + size
        round.metrics = {"train_loss": loss_sum / examples} if examples else {}
        round.metrics |= {name: sum(values) / len(values) for name, values in reported.items()}
        if buffers.weight and not round.replaced:
            server = self._hooks.server
            replied = server._replied_weight / server.total_weight if self._strategy._averages_over_all else 1
            state.buffers = buffers.mixed_into(state.buffers, self._strategy.buffer_share * replied)

    def duration_us(self, client: int, share_of_work: float = 1) -> int:
        """The simulated time of a task of this client, with that share of the work that `train` gives."""
        rows = self._train.count_rows(int(self._clock.examples[client]))
        return self._clock.fleet.duration_us(client, share_of_work * rows, *self._traffic(client, 1))

    def _check_schedule(self, share_of_work: float) -> None:
        self._strategy.schedule.check(self._clock, functools.partial(self.duration_us, share_of_work=share_of_work))

    def _traffic(self, client: int, sent_together: int) -> tuple[int, int]:
        return self._hooks.traffic(client, *self._model_store.traffic(client, sent_together))

    def _work(self, task: ClientTask) -> float:
        """A task's work in rows: what was measured, or else what the options give."""
        if task.work is not None:
            return task.work
        return self._train.count_rows(int(self._clock.examples[task.client]), task.steps)

    def _send(self, drawn: list[int]) -> None:
        """Send each of these clients a task. One that is drawn twice trains once and counts twice."""
        if not drawn:
            return
        round = self._clock.round
        times_drawn = Counter(drawn)
        thresholds = self._pipeline.thresholds(self._state.pipeline)  # of clipping and zeroing
        whole = self._train.steps or self._train.epochs
        limits = self._clock.fleet.partial_work(round.number, round.sent.total(), len(times_drawn), whole)
        is_first = self._state.last_sent_us < 0
        downloads: dict[ClientTask, int] = {}
        for (client, times), limit in zip(times_drawn.items(), limits, strict=True):
            traffic = self._traffic(client, len(times_drawn))
            task, bytes_down = self._make_task(client, times, self._steps_of(client, limit), traffic, thresholds)
            self._clock.dispatch(task)
            downloads[task] = bytes_down
        if self._measures_work:
            measured = self._measured(downloads)
            self._clock.requeue(measured)
            if is_first:
                self._check_schedule(min(self._work(task) / self._work(replace(task, work=None)) for task in measured))

    def _steps_of(self, client: int, limit: int | None) -> int | None:
        """The steps of a straggler, whose limit is in steps if `train.steps` is set, and otherwise in epochs."""
        if limit is None or self._train.steps:
            return limit
        return limit * self._train.steps_per_epoch(int(self._clock.examples[client]))

    def _make_task(
        self, client: int, times: int, steps: int | None, traffic: tuple[int, int], thresholds: Mapping[str, float]
    ) -> tuple[ClientTask, int]:
        """A client's task, and the bytes that it downloads. Only a straggler that stops early has `steps`."""
        round = self._clock.round
        fleet = self._clock.fleet
        model, arrays = self._hooks.assign(client)
        bytes_down = traffic[0] + _bytes_of(arrays)
        self._state.totals.bytes_down += bytes_down
        partial = fleet.options.partial_work
        is_given_up = steps is not None and partial is not None and not partial.keep
        rows = self._train.count_rows(int(self._clock.examples[client]), steps)
        task = ClientTask(
            client,
            *model,
            state=self._client_states.get("client", client),
            thresholds=thresholds,
            weight=self._hooks.weight(client) * times,
            sent_round=round.number,
            repeat=round.sent[client],
            sent_us=self._state.time_us,
            due_us=self._due_us(client, rows, bytes_down, traffic[1]),
            dropped=is_given_up or fleet.drops(round.number, client, round.sent[client]),
            bytes_up=traffic[1],
            steps=steps,
            arrays=arrays,
        )
        return task, bytes_down

    def _due_us(self, client: int, work: float, bytes_down: int, bytes_up: int) -> int:
        clock = self._clock
        return clock.now_us + clock.selecting_us + clock.fleet.duration_us(client, work, bytes_down, bytes_up)

    def _measured(self, downloads: Mapping[ClientTask, int]) -> list[ClientTask]:
        """Train tasks that were just sent, and return them with the work that they took and all that they upload."""
        tasks = sorted(downloads, key=_by_arrival)
        results = self._model_store.train_now(tasks, self._strategy.schedule.waits_for_all)
        measured = []
        for task, result in zip(tasks, results, strict=True):
            assert result.work is not None
            self._bypass.judge(result.used)
            bytes_up = task.bytes_up + _bytes_of(result.arrays)
            due_us = self._due_us(task.client, result.work, downloads[task], bytes_up)
            measured.append(replace(task, work=result.work, bytes_up=bytes_up, due_us=due_us))
        return measured

    def _receive(self, task: ClientTask) -> None:
        """End a task that is due: record its outcome, and apply its result if that is wanted and usable."""
        state, round = self._state, self._clock.round
        result = None
        if task.dropped:
            outcome = "dropped"
        elif not self._strategy.schedule.accepts(task, self._clock):
            outcome = "discarded"
        else:
            result = self._model_store.train_client(task, self._tasks_to_train)
            outcome = "applied" if result.usable else "rejected"

        del state.in_flight[task.client]
        state.cohorts.pop(task.client, None)  # A discarded task may have begun to train.
        staleness = round.number - task.sent_round
        times = task.sent_us / 1e6, round.number, state.time_us / 1e6
        round.uploads.append(UploadRow(task.client, task.sent_round, *times, staleness, outcome))
        round.epochs.append(self._work(task) / int(self._clock.examples[task.client]))
        state.totals.bytes_up += 0 if task.dropped else task.bytes_up
        self._pipeline.observe(state.pipeline, task.client, outcome, result.measurements if result else {})
        if result and result.usable:
            self._apply(task, result, staleness)
        elif not staleness:
            round.expected_uploads -= 1
        if outcome == "rejected":
            self._rejections += 1
            level = logging.WARNING if self._rejections <= _REJECTIONS_TO_WARN_OF else logging.INFO
            log.log(level, "Rejected client %d's upload in round %d: it is not finite.", task.client, round.number)
        check_rejections(state, outcome)

    def _tasks_to_train(self) -> list[ClientTask]:
        """The tasks in flight that have not begun to train and whose uploads will be needed, soonest first."""
        state = self._state
        untrained = [task for task in state.in_flight.values() if not task.dropped and task.client not in state.cohorts]
        untrained.sort(key=_by_arrival)
        return self._strategy.schedule.expected(self._clock, untrained)

    def _apply(self, task: ClientTask, result: ClientResult, staleness: int) -> None:
        round, examples = self._clock.round, int(self._clock.examples[task.client])
        round.usable_uploads += 1
        round.fresh_uploads += not staleness
        row = len(round.uploads) - 1
        usable = _Usable(row, task.weight, result.buffers, result.state, result.loss, result.metrics, result.is_summed)
        self._usable.append(usable)
        if not self._strategy.schedule.is_synchronous:
            # At once, since the client may be sent its next task before the round closes.
            self._client_states.put("client", task.client, result.state)
            usable.state = {}
        if result.is_summed:
            return
        upload = Upload(
            client=task.client,
            delta=read_only(result.delta),
            sent_weights=task.weights,
            buffers=result.buffers,
            weight=task.weight,
            sent_round=task.sent_round,
            staleness=staleness,
            steps=result.steps or task.steps or self._train.count_steps(examples),
            learning_rate=self._train.learning_rate(task.sent_round)
            if result.learning_rate is None
            else result.learning_rate,
            arrays=result.arrays,
        )
        steps, added = round.server_steps, round.added[task.client]
        self._hooks.on_upload(upload)
        usable.is_used = round.server_steps > steps or round.added[task.client] > added
        round.added[task.client] = added  # From here on, `added` counts only what `on_round_end` adds.


def _by_arrival(task: ClientTask) -> tuple[int, int]:
    return task.due_us, task.client


def _bytes_of(arrays: Mapping[str, Array]) -> int:
    return sum(each.nbytes for each in arrays.values()) if arrays else 0
