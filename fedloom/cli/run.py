"""fedloom run."""

from pathlib import Path
from typing import Annotated

import typer

from fedloom.cli.flags import RunFlags, Set, with_run_flags


@with_run_flags
def run(
    flags: RunFlags,
    file: Annotated[Path, typer.Argument(help="An experiment's options, in YAML or JSON.", show_default=False)],
    assignments: Set = None,
) -> None:
    """Run one experiment, as a Prefect flow on Dask, tracked in MLflow."""
    from fedloom.cli.launch import launch
    from fedloom.cli.logs import start_logs
    from fedloom.options.loading import load_experiment
    from fedloom.options.overrides import parse_assignments
    from fedloom.options.preflight import preflight

    start_logs(flags)
    options = load_experiment(file, parse_assignments(assignments or []))
    preflight(options)
    launch(options, None, flags)
