"""fedloom check."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedloom.cli import flags

if TYPE_CHECKING:
    from fedloom.data.shards import Shards
    from fedloom.options.experiment import Experiment
    from fedloom.store import Store


def check(
    file: Annotated[Path, typer.Argument(help="An experiment or a sweep, in YAML or JSON.", show_default=False)],
    assignments: flags.Set = None,
    store: flags.StoreUrl = None,
) -> None:
    """Validate an experiment against its data and show the split, or each setting of a sweep. Nothing is trained."""
    from fedloom.cli.logs import start_logs
    from fedloom.options.loading import is_sweep, read_options
    from fedloom.options.overrides import parse_assignments
    from fedloom.store import Store

    start_logs(flags.RunFlags())
    check_file = _check_sweep if is_sweep(read_options(file)) else _check_experiment
    print(f"{file} is valid: {check_file(file, parse_assignments(assignments or []), Store.at(store))}.")


def _check_experiment(file: Path, overrides: dict[str, Any], store: "Store") -> str:
    from rich.console import Console

    from fedloom.cli.logs import console
    from fedloom.data.distribution import distribution_table
    from fedloom.options.loading import load_experiment
    from fedloom.options.preflight import preflight

    options = load_experiment(file, overrides)
    preflight(options)
    shards = _shards(options, store)
    from fedloom.sweep.trial import try_out

    trainer = try_out(options, shards)
    for note in shards.notes:
        console.print(note, style="yellow", markup=False, emoji=False)
    Console(highlight=False).print(distribution_table(shards))
    return f"{options.strategy.type} on {options.model.type}. Trainer: {trainer}"


def _check_sweep(file: Path, overrides: dict[str, Any], store: "Store") -> str:
    from fedloom.options.sweep import load_sweep
    from fedloom.sweep.cells import cells_of
    from fedloom.sweep.plan import plan_of
    from fedloom.sweep.settings import Mistakes

    plan, mistakes = plan_of(load_sweep(file, overrides)), Mistakes()
    plan.preflight()
    from fedloom.sweep.trial import try_out

    for cell in cells_of(plan.settings, plan.seeds[:1]):
        with mistakes.noted(cell.setting.name):
            trainer = try_out(cell.experiment, _shards(cell.experiment, store), plan.target)
            print(f"{cell.setting.name}. Trainer: {trainer}.")
    mistakes.refuse()
    settings, seeds = len(plan.settings), len(plan.seeds)
    return f"settings × seeds = {settings} × {seeds} = {settings * seeds:,} runs"


def _shards(options: "Experiment", store: "Store") -> "Shards":
    from fedloom.cli.display import Display
    from fedloom.data import preparation

    with Display() as display:
        fetched = preparation.fetch(options.data, store, display.downloading)
        display.stage("Sharding")
        return preparation.shard(options.data, options.seed, fetched, store)
