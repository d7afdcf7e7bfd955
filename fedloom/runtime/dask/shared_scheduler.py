"""What a scheduler needs that outlives many runs: `dask scheduler --preload fedloom.runtime.dask.shared_scheduler`."""

from distributed import Scheduler

from fedloom.runtime.dask.nodes import NoSpans


def dask_setup(scheduler: Scheduler) -> None:
    """Keep the scheduler from growing with every task that it has ever run."""
    scheduler.extensions["spans"] = NoSpans(scheduler)
