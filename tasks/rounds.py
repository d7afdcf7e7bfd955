"""The tasks of a round. Where rounds are short, one `train` task plays many, and leaves the last open."""

import logging
import time
from typing import Any

from fedloom.tasks.live_run import LiveRun
from fedloom.tasks.step import step

log = logging.getLogger(__name__)


def _from_round(parameters: dict[str, Any]) -> str:
    return f"train from round {parameters['live'].run.state.round + 1}"


@step(_from_round)
def train(live: LiveRun, for_s: float) -> None:
    until = time.monotonic() + for_s
    live.train()
    while time.monotonic() < until:
        live.aggregate()
        if live.run.ending:
            return
        live.evaluate()
        if live.run.ending:
            return
        live.train()


@step()
def aggregate(live: LiveRun) -> None:
    live.aggregate()


@step()
def evaluate(live: LiveRun) -> None:
    live.evaluate()


@step()
def track(live: LiveRun) -> None:
    live.lease.check()
    live.tracker.log(live.untracked)
    live.untracked = []


@step()
def checkpoint(live: LiveRun) -> None:
    start = time.monotonic()
    with live.stopwatch.timing("checkpoint"):
        live.lease.check()
        live.checkpoints.save(live.run)
    live.saving_s = time.monotonic() - start
    log.info("Checkpoint at round %d, in %.2f s.", live.run.state.round, live.saving_s)
