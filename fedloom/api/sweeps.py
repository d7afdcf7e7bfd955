"""Running a sweep, and its result."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedloom.api.launch import Resources, ready_for_flows
from fedloom.api.progress import SweepDisplay
from fedloom.core import live
from fedloom.sweeps.options import Sweep, load_sweep
from fedloom.sweeps.plan import plan_of

if TYPE_CHECKING:
    from fedloom.api.sweep_result import SweepResult
    from fedloom.flows.sweep import Outcome


def run_sweep(
    options: Mapping[str, Any] | str | os.PathLike[str],
    *,
    workers: int | None = None,
    device: str | None = None,
    store: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> "SweepResult":
    """Run a sweep as `fedloom sweep` does: tune, run every cell that has not finished yet, and report.

    If a cell fails, the error is raised once the others have run. Calling again retries only what failed.

    Args:
        options: The sweep's options: a mapping, or the path of a file.
        workers: The number of local Dask workers. By default there is one for each core or GPU.
        device: cpu, cuda or mps. By default it is FEDLOOM_DEVICE, or else cpu.
        store: A folder or an s3:// address for shards and checkpoints. By default it is FEDLOOM_STORE, or else a
            folder in the home.
        out: A folder to write the report's files to.
        progress: Whether to show progress bars, and a line for each cell that ends.

    Returns:
        The sweep's tables and its report.
    """
    sweep = load_sweep(options if isinstance(options, Mapping) else Path(options))
    for setting in plan_of(sweep).settings:
        # So that the runs' models can be loaded for as long as this process lasts.
        live.keep(setting.experiment.references(with_data=False))
    resources = Resources.of(workers, device, store)
    display = SweepDisplay(sweep.name, quiet=not progress)
    outcome = launch_sweep(sweep, resources, display)
    from fedloom.api.sweep_result import SweepResult
    from fedloom.flows.sweep import CellsFailed

    result = SweepResult(outcome)
    if out is not None:
        result.save(out)
    if outcome.failed:
        raise CellsFailed(outcome)
    return result


def launch_sweep(sweep: Sweep, resources: Resources, display: SweepDisplay) -> "Outcome":
    """Take a sweep to its report. The outcome names the cells that failed."""
    plan_of(sweep).preflight()
    with ready_for_flows(resources, display):
        from fedloom.flows import sweep as flows

        try:
            return flows.sweep(sweep)
        except flows.CellsFailed as error:
            return error.outcome
