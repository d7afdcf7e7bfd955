"""The checks that a new run must pass once its schedule is settled. A run that resumes is not held to them."""

import statistics
from collections.abc import Callable

from fedloom.aggregation.pipeline import Pipeline
from fedloom.aggregation.stage import Turnout
from fedloom.algorithms.server.base import REGULAR_ROUNDS, Strategy, overrides
from fedloom.algorithms.server.options import StrategyOptions
from fedloom.algorithms.server.schedules import Always, AskingOnce, InRounds, OnTick, Schedule, microseconds
from fedloom.core.numeric import ceil_of
from fedloom.data.shards import Shards

_CLIENTS_TO_TIME = 1000


def check_new_run(
    options: StrategyOptions,
    strategy: Strategy,
    pipeline: Pipeline,
    shards: Shards,
    duration_us: Callable[[int], int],
    trains_when_sent: bool,
) -> None:
    """Raise InputError if the strategy or a stage could not do what its options say, with these clients.

    A client method `trains_when_sent`, and so only beside the clients that are sent work at the same moment.
    """
    options.check(shards.clients)
    schedule = strategy.schedule
    # An `on_upload` may keep uploads for later rounds.
    is_known = REGULAR_ROUNDS in strategy.traits or not overrides(strategy, "on_upload")
    uploads = schedule.usual_uploads(shards.clients)
    asked = ceil_of(schedule.over_selection, uploads) if isinstance(schedule, InRounds) else uploads
    trains_alone = trains_when_sent and not isinstance(schedule, AskingOnce)
    at_work = 1 if trains_alone else _at_work(schedule, shards.clients, duration_us)
    pipeline.check(Turnout(uploads if is_known else None, asked, at_work), shards)


def _at_work(schedule: Schedule, clients: int, duration_us: Callable[[int], int]) -> int:
    """About how many clients train at the same time."""
    if isinstance(schedule, Always):
        return schedule.concurrency
    if isinstance(schedule, OnTick):
        sample = range(0, clients, -(-clients // _CLIENTS_TO_TIME))
        usual_us = statistics.median_low(map(duration_us, sample))
        return min(-(-usual_us // microseconds(schedule.period_ms)), clients)
    return schedule.usual_uploads(clients)
