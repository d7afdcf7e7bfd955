"""The experiment flow: download → shard → (train → aggregate → evaluate → track → checkpoint)… → report."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping

from prefect import flow
from prefect.artifacts import create_progress_artifact, update_progress_artifact

from fedloom.engine.ending import Ending
from fedloom.errors import RunError, StateLost
from fedloom.lease import LeaseLost
from fedloom.options.experiment import Experiment
from fedloom.records import RunRecord
from fedloom.tasks import rounds
from fedloom.tasks.artifacts import announce, report
from fedloom.tasks.live_run import LiveRun
from fedloom.tasks.opening import begun, restore, resumed
from fedloom.tasks.site import Site, current_site
from fedloom.tasks.watcher import Status, Summary

log = logging.getLogger(__name__)

_SHORTEST_STRETCH_S, _LONGEST_STRETCH_S = 3.0, 30.0
_MOST_LOSSES_WITHOUT_PROGRESS = 5
_FAREWELL_S = 10.0


@flow(name="experiment", flow_run_name="{options.name}", persist_result=False)
def experiment(options: Experiment = Experiment(), resume: str | None = None) -> Summary:  # noqa: B008
    """Run one federated-learning experiment, and track it in MLflow."""
    with current_site() as site:
        summary = conduct(options, site, resume)
    if summary.status == "diverged":
        raise RunError(f"The run diverged: {summary.reason}.")
    return summary


def conduct(
    options: Experiment, site: Site, resume: str | None = None, name: str | None = None, tags: Mapping[str, str] = {}
) -> Summary:
    """Carry a run through, from inside a flow; `resume` is the id of one to continue. Threads may do so at once."""
    with resumed(resume, options, site, tags) if resume else begun(options, site, name, tags) as live:
        try:
            site.watcher.started(live.tracker.run_id, live.run)
            announce(live)
            summary = _finish_through_losses(live)
            live.tracker.end(summary.status, summary.reason)
            dataclasses.replace(RunRecord.read(site.store, summary.run_id), ended=True).write(site.store)
        except BaseException as error:
            # Ctrl-C, SIGTERM and a cancellation in Prefect's UI are the BaseExceptions that are no Exception.
            status: Status = "failed" if isinstance(error, Exception) else "interrupted"
            summary = live.summary(status, str(error) if status == "failed" else "it was stopped")
            site.watcher.ended(summary)
            if not isinstance(error, LeaseLost):
                live.tracker.end(status, summary.reason, _FAREWELL_S)
            raise
        finally:
            live.run.placement.close()
    site.watcher.ended(summary)
    return summary


def _finish_through_losses(live: LiveRun) -> Summary:
    """A worker that is lost with part of the run's state sends the run back to its latest checkpoint."""
    losses: list[int] = []
    while True:
        try:
            if losses:
                live.run.placement.close()
                live.run = restore(live.run.options, live.run.shards, live.site, live.checkpoints)
            return live.summary(*_play(live), report(live))
        except StateLost as error:
            losses.append(live.checkpoints.round)
            if losses.count(losses[-1]) > _MOST_LOSSES_WITHOUT_PROGRESS:
                raise
            log.warning("%s Going back to round %d.", error, losses[-1])


def _play(live: LiveRun) -> Ending:
    run, bar = live.run, create_progress_artifact(100 * live.run.progress, description="Rounds")
    stretch_s = 0.0
    while not (ending := run.ending):
        rounds.train(live, stretch_s)
        if run.round_is_open:
            rounds.aggregate(live)
        if run.evaluation_is_due:
            rounds.evaluate(live)
        rounds.track(live)
        rounds.checkpoint(live)
        # A progress bar is no reason to lose a run.
        with contextlib.suppress(Exception):
            update_progress_artifact(bar, 100 if run.ending else 100 * run.progress)  # type: ignore[arg-type]
        # A crash loses about a tenth of a short run, and checkpoints take at most a twentieth of any.
        stretch_s = min(max(live.stopwatch.elapsed_s / 10, _SHORTEST_STRETCH_S), _LONGEST_STRETCH_S)
        stretch_s = max(stretch_s, 20 * live.saving_s)
    return ending
