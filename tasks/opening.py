"""Beginning a run, or taking one up again: its lease, its record, its engine and its run in MLflow."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator, Mapping

from fedloom import user_code
from fedloom.data.shards import MANIFEST, Shards, open_shards
from fedloom.engine.checkpoints import Checkpoints
from fedloom.engine.run import Run
from fedloom.errors import InputError
from fedloom.options.experiment import Experiment
from fedloom.options.loading import load_experiment
from fedloom.records import RunRecord, run_folder, run_lease
from fedloom.tasks.data import download, shard
from fedloom.tasks.live_run import LiveRun
from fedloom.tasks.provenance import provenance
from fedloom.tasks.site import Site
from fedloom.tasks.tracking import Tracker

log = logging.getLogger(__name__)


@contextlib.contextmanager
def begun(options: Experiment, site: Site, name: str | None, tags: Mapping[str, str]) -> Iterator[LiveRun]:
    shards = shard(options, download(options, site), site)
    # MLflow hears of a run only once its options are known to fit its data.
    run = Run(options, shards, site.executor, site.device)
    tracker = Tracker.create(
        site.tracking_uri, options.name, name, options.params(), provenance(run, site) | dict(tags)
    )
    folder = run_folder(site.store, tracker.run_id)
    run.client_states.keep_in(folder)
    with run_lease(site.store, tracker.run_id) as lease:
        record = RunRecord(
            tracker.run_id, options.model_dump(mode="json"), shards.digest, _user_code(options), time.time()
        )
        record.write(site.store)
        yield LiveRun(run, site, Checkpoints(folder), tracker, lease)


@contextlib.contextmanager
def resumed(run_id: str, options: Experiment, site: Site, tags: Mapping[str, str]) -> Iterator[LiveRun]:
    """`options` are the run's own, but perhaps for `stop`."""
    with run_lease(site.store, run_id) as lease:
        record = RunRecord.read(site.store, run_id)
        before = load_experiment(record.options)
        if changed := [name for name, code in _user_code(options).items() if record.user_code.get(name, code) != code]:
            log.warning("%s has changed since this run began, so its result may differ.", ", ".join(changed))

        checkpoints = Checkpoints(run_folder(site.store, run_id))
        run = restore(options, _shards_of(record, options, site), site, checkpoints)
        if run.evaluation_is_due:
            raise InputError(f"Run {run_id} is at round {run.state.round}, which is past that limit. Raise it.")

        tracker = Tracker.reopen(site.tracking_uri, run_id)
        for part in checkpoints.parts("history"):
            tracker.log(part.to_dict("records"))
        # MLflow's params cannot change.
        extended = {f"extended.{key}": value for key, value in options.params().items() - before.params().items()}
        tracker.tag(provenance(run, site) | dict(tags) | extended)
        dataclasses.replace(record, options=options.model_dump(mode="json"), updated=time.time(), ended=False).write(
            site.store
        )
        yield LiveRun(run, site, checkpoints, tracker, lease)


def restore(options: Experiment, shards: Shards, site: Site, checkpoints: Checkpoints) -> Run:
    """The engine at the latest checkpoint, or at its start if there is none."""
    return Run(options, shards, site.executor, site.device, checkpoints.folder, checkpoints.latest())


def _shards_of(record: RunRecord, options: Experiment, site: Site) -> Shards:
    kept = site.store / "shards" / record.shards
    if kept.exists(MANIFEST):
        return open_shards(kept.url)
    shards = shard(options, download(options, site), site)
    if shards.digest != record.shards:
        raise InputError(f"Run {record.run_id}'s shards are gone, and its data has changed since. Restore one of them.")
    return shards


def _user_code(options: Experiment) -> dict[str, str]:
    return {reference: user_code.fingerprint(reference) for reference in options.references()}
