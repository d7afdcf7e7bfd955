"""The commands `fedloom run` and `fedloom resume`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import filesize
from rich.console import Console
from rich.text import Text

from fedloom.api.console import console
from fedloom.api.progress import Display, scores
from fedloom.cli.flags import RunFlags, Set, with_run_flags
from fedloom.cli.terminal import print_fields, stoppable
from fedloom.core.errors import InputError
from fedloom.runtime.callbacks import Summary
from fedloom.runtime.keys import link

if TYPE_CHECKING:
    from fedloom.options.experiment import Experiment


@with_run_flags
def run(
    flags: RunFlags,
    file: Annotated[Path, typer.Argument(help="An experiment's options, in YAML or JSON.", show_default=False)],
    assignments: Set = None,
) -> None:
    """Run one experiment, as a Prefect flow on Dask, tracked in MLflow."""
    from fedloom.options.loading import load_experiment, preflight
    from fedloom.options.overrides import parse_assignments

    options = load_experiment(file, parse_assignments(assignments or []))
    preflight(options)
    _launch(options, None, flags)


@with_run_flags
def resume(
    flags: RunFlags,
    run_id: Annotated[str | None, typer.Argument(help="Its id, or the start of it.", show_default="latest")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="stop.KEY=VALUE", help="Extend it, such as stop.rounds=200.")
    ] = None,
    edited_code: Annotated[
        bool, typer.Option("--edited-code", help="Go on with your code as it is now, and leave the run's sweep.")
    ] = False,
) -> None:
    """Continue a run from its last checkpoint, by default the latest unfinished one."""
    from fedloom.api.runs import options_to_resume
    from fedloom.options.overrides import parse_assignments
    from fedloom.storage.records import find_run, latest_run
    from fedloom.storage.store import Store

    overrides = parse_assignments(assignments or [])
    kept_in = Store.at(flags.store)
    others = [key for key in overrides if key.partition(".")[0] != "stop"]
    if others:
        raise InputError(f"--set {others[0]}: a resumed run can change only stop. Start a new run instead.")
    record = find_run(kept_in, run_id) if run_id else latest_run(kept_in, or_ended=bool(overrides))
    _launch(options_to_resume(record, overrides), record.run_id, flags, edited_code)


def _launch(options: "Experiment", resume: str | None, flags: RunFlags, edited_code: bool = False) -> None:
    from fedloom.api.runs import launch
    from fedloom.storage.store import Store

    display = Display()
    resources = flags.resources()
    try:
        with stoppable(lambda: "Stopped." if display.summary else "Stopped before the run began."):
            summary = launch(options, resume, resources, display, edited_code)
    finally:
        if display.summary:
            store = resources.store
            _print_result(display.summary, flags.as_json, None if store == Store.at() else store.url)
    if summary.status == "diverged":
        raise typer.Exit(1)


def _print_result(summary: Summary, as_json: bool, store_url: str | None) -> None:
    if as_json:
        print(json.dumps(summary.as_json()))
    if summary.status in ("failed", "interrupted"):
        where = f" --store {shlex.quote(store_url)}" if store_url else ""
        console.print(f"To continue from the last checkpoint: fedloom resume {summary.run_id}{where}", markup=False)
    elif not as_json:
        _print_summary(summary)
    elif summary.status == "diverged":
        console.print(f"Diverged: {summary.reason}.", markup=False)


def _print_summary(summary: Summary) -> None:
    metrics = summary.metrics
    main = summary.main_metric
    out = Console(highlight=False, soft_wrap=True)
    colour = "green" if summary.status == "finished" else "red"
    out.print(Text.assemble((summary.status.capitalize(), f"bold {colour}"), f": {summary.reason}."))
    up = filesize.decimal(int(metrics["bytes_up"]))
    down = filesize.decimal(int(metrics["bytes_down"]))
    real = f", {metrics['system/elapsed_s']:,.1f} s real" if "system/elapsed_s" in metrics else ""
    # Only a terminal gets the server's key: other accounts may be able to read a job's log.
    page = link(summary.url) if summary.url and out.is_terminal else summary.url
    personal = scores(metrics, "personal_test", main)
    on_validation = scores(metrics, "personal_validation", main)
    if on_validation and not personal:
        personal = f"{on_validation}, on validation rows"
    rows = {
        "Personal": personal,
        "Test": scores(metrics, "test", main),
        "Validation": scores(metrics, "validation", main),
        "Privacy": f"ε = {metrics['epsilon']:.3f}" if "epsilon" in metrics else "",
        "Rounds": f"{summary.rounds:,} in {summary.sim_time_s:,.1f} s simulated{real}",
        "Skipped": f"{metrics['rounds_skipped']:,.0f} of those rounds" if metrics["rounds_skipped"] else "",
        "Traffic": f"{up} up, {down} down",
        "Weights": (summary.weights_sha256 or "")[:16],
        "See it": page or f"run `fedloom up`, and open run {summary.run_id} in MLflow",
    }
    print_fields(rows, 12)
