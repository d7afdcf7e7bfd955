"""The commands `fedloom runs` and `fedloom clean`."""

import math
from typing import TYPE_CHECKING, Annotated

import typer
from rich import filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedloom.cli.flags import StoreUrl
from fedloom.core.errors import RunError, first_few, plural

if TYPE_CHECKING:
    from fedloom.storage.cleaning import Cleaning

_ID_SHOWN = 8
_SCORES = {
    "Accuracy": ("test_accuracy", ".2%"),
    "Loss": ("test_loss", ".4g"),
    "Personal": ("personal_test_accuracy", ".2%"),
}
_COLOURS = {"finished": "green", "running": "cyan", "failed": "red", "diverged": "red", "interrupted": "yellow"}
_KINDS = {
    "checkpoints": ("the checkpoints of {}", "ended run"),
    "shards": ("{} of shards that no run needs", "set"),
    "frozen": ("{} of frozen weights", "cached file"),
    "temporary": ("{}", "left-over temporary file"),
}
_REASONS = {
    "running": "in use",
    "unfinished": "unfinished or paused",
    "personal": "with personal models that MLflow does not have (--personal removes them)",
    "later format": "of a later fedloom",
    "not removed": "that could not be removed",
}


def runs(
    name: Annotated[
        str | None, typer.Argument(help="An experiment's or a sweep's name, or the start of an id.", show_default="all")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="Show only this many of the latest; 0 for all.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print them as JSON.")] = False,
) -> None:
    """List the tracked runs, the latest first."""
    from fedloom.runtime.mlflow.runs import list_runs

    found = list_runs(name)
    shown = found.head(limit or len(found))
    if as_json:
        print(shown.to_json(orient="records", date_format="iso", double_precision=15))
        return
    if found.empty:
        print(f"No run has the name or the id '{name}'." if name else "There are no runs yet.")
        return
    table = Table(box=None, pad_edge=False, header_style="dim")
    columns = {heading: (metric, form) for heading, (metric, form) in _SCORES.items() if shown[metric].notna().any()}
    for heading in ("Id", "Started", "Status"):
        table.add_column(heading, no_wrap=True)
    for heading in ("Rounds", *columns):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Name", overflow="fold")
    for run in shown.itertuples():
        started = f"{run.started.to_pydatetime().astimezone():%b %d %H:%M}"
        values = ((getattr(run, metric), form) for metric, form in columns.values())
        scores = ["" if math.isnan(value) else format(value, form) for value, form in values]
        status = Text(run.status, _COLOURS.get(run.status, ""))
        names = Text.assemble(run.name, (f" {run.run_name}", "dim"))
        table.add_row(run.run_id[:_ID_SHOWN], started, status, f"{run.rounds:,}", *scores, names)
    Console(highlight=False).print(table)
    hidden = len(found) - len(shown)
    if hidden:
        print(f"{plural(hidden, 'earlier run')} not shown. --limit 0 shows all.")


def clean(
    run_ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN_ID]...", help="Only these runs' checkpoints. The start of an id will do."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Remove it. Without this, nothing is removed.")] = False,
    personal: Annotated[
        bool, typer.Option("--personal", help="Also checkpoints that hold the only copy of personal models.")
    ] = False,
    store: StoreUrl = None,
) -> None:
    """Say what space can be freed in the store, and with --yes free it. Results in MLflow stay."""
    from fedloom.storage import cleaning
    from fedloom.storage.records import find_run
    from fedloom.storage.store import Store

    where = Store.at(store)
    only = list(dict.fromkeys(find_run(where, start).run_id for start in run_ids or []))
    done = cleaning.clean(where, only, personal, remove=yes)
    _print_cleaning(done, where.url, yes)
    if done.failures:
        raise RunError(f"{plural(len(done.failures), 'removal')} failed. {done.failures[0]}")


def _headline(cleaning: "Cleaning", url: str, is_done: bool) -> str:
    total = filesize.decimal(sum(item.size for item in cleaning.items))
    if not cleaning.items:
        return f"Nothing was freed in {url}." if cleaning.failures else f"Nothing to free in {url}."
    if cleaning.are_versions_kept:
        return f"Removed {total} in {url}. Its bucket keeps earlier versions, which take that space until they expire:"
    return f"{'Freed' if is_done else 'Can free'} {total} in {url}:"


def _print_cleaning(cleaning: "Cleaning", url: str, is_done: bool) -> None:
    def line(sizes: list[int], what: str) -> None:
        if sizes:
            print(f"{filesize.decimal(sum(sizes)):>12}  {what}")

    print(_headline(cleaning, url, is_done))
    for kind, (phrase, noun) in _KINDS.items():
        sizes = [item.size for item in cleaning.items if item.kind == kind]
        line(sizes, phrase.format(plural(len(sizes), noun)))
    if cleaning.kept:
        print("Kept, with their shards:")
    for reason, phrase in _REASONS.items():
        sizes_by_id = {run_id[:_ID_SHOWN]: size for run_id, (why, size) in cleaning.kept.items() if why == reason}
        line([*sizes_by_id.values()], f"{plural(len(sizes_by_id), 'run')} {phrase}: {first_few(sizes_by_id, 3)}")
    if cleaning.is_busy:
        print("All shards are kept, since a sweep is running or a run is starting.")
    if cleaning.personal:
        verb = "are" if is_done else "would be"
        print(f"The personal models of {plural(len(cleaning.personal), 'run')} {verb} lost.")
    if cleaning.items and not is_done:
        print("Add --yes to remove it. Results stay in MLflow, but extending a cleaned run trains it from the start.")
