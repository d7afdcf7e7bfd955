"""The command `fedloom sweep`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from fedloom.api.progress import SweepDisplay
from fedloom.cli.flags import RunFlags, Set, with_run_flags
from fedloom.cli.report import Out, show_report
from fedloom.cli.terminal import stoppable


@with_run_flags
def sweep(
    flags: RunFlags,
    file: Annotated[Path, typer.Argument(help="A sweep's options, in YAML or JSON.", show_default=False)],
    assignments: Set = None,
    out: Out = None,
) -> None:
    """Run every cell of variants × grid × seeds that has not finished yet, then report."""
    from fedloom.api.sweeps import launch_sweep
    from fedloom.options.overrides import parse_assignments
    from fedloom.sweeps.options import load_sweep

    options = load_sweep(file, parse_assignments(assignments or []))
    with stoppable(lambda: "Stopped. The same command continues the sweep, and keeps what has run."):
        outcome = launch_sweep(options, flags.resources(), SweepDisplay(options.name))
    from fedloom.flows.sweep import CellsFailed

    if flags.as_json:
        print(json.dumps({"runs": [run.as_json() for run in outcome.runs]}))
    Console(stderr=flags.as_json).print()
    show_report(outcome.report, outcome.files, outcome.comparison_page, out, stderr=flags.as_json)
    if outcome.failed:
        raise CellsFailed(outcome)
