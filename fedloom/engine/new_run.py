"""The checks that a new run must pass once its schedule is settled. A run that resumes is not held to them."""

import statistics
from collections.abc import Callable

from fedloom.aggregation.pipeline import Pipeline
from fedloom.aggregation.stage import Turnout
from fedloom.algorithms.server.base import Strategy
from fedloom.algorithms.server.options import StrategyOptions
from fedloom.algorithms.server.schedules import Always, OnTick, Schedule, microseconds
from fedloom.data.shards import Shards

_CLIENTS_TO_TIME = 1000


def check_new_run(
    options: StrategyOptions, strategy: Strategy, pipeline: Pipeline, shards: Shards, duration_us: Callable[[int], int]
) -> None:
    """Raise InputError if the strategy or a stage could not do what its options say, with these clients."""
    options.check(shards.clients)
    schedule = strategy.schedule
    # A user's `on_upload` may keep uploads for later rounds.
    is_known = options.is_built_in or not strategy._reads_uploads
    updates = schedule.usual_uploads(shards.clients) if is_known else None
    pipeline.check(Turnout(updates, _at_work(schedule, shards.clients, duration_us)), shards)


def _at_work(schedule: Schedule, clients: int, duration_us: Callable[[int], int]) -> int:
    """About how many clients train at the same time."""
    if isinstance(schedule, Always):
        return schedule.concurrency
    if isinstance(schedule, OnTick):
        sample = range(0, clients, -(-clients // _CLIENTS_TO_TIME))
        usual_us = statistics.median_low(map(duration_us, sample))
        return min(-(-usual_us // microseconds(schedule.period_ms)), clients)
    return schedule.usual_uploads(clients)
