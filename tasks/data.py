"""The Prefect tasks that download a run's data and shard it."""

import logging

from fedloom.data import preparation
from fedloom.data.io.files import Fetched
from fedloom.data.shards import Shards
from fedloom.options.experiment import Experiment
from fedloom.runtime.prefect.client import uncached_task
from fedloom.runtime.runtime import Runtime

log = logging.getLogger(__name__)


@uncached_task()
def download(options: Experiment, runtime: Runtime) -> Fetched:
    runtime.callback.stage("Fetching the data")
    return preparation.fetch(options.data, runtime.callback.downloading)


@uncached_task()
def shard(options: Experiment, fetched: Fetched, runtime: Runtime) -> Shards:
    runtime.callback.stage("Sharding")
    shards = preparation.shard(options.data, options.seed, fetched, runtime.store)
    for note in shards.notes:
        log.warning("%s", note)
    return shards
