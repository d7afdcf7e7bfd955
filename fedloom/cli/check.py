"""fedloom check."""

from fedloom.cli import flags


def check(file: flags.File, assignments: flags.Set = None, store: flags.StoreUrl = None) -> None:
    """Validate an experiment against its data, and show the split. Nothing is trained."""
    from rich.console import Console

    from fedloom.cli.display import Display
    from fedloom.cli.logs import Logs, console
    from fedloom.options.loading import load_experiment
    from fedloom.options.overrides import parse_assignments
    from fedloom.options.preflight import preflight

    Logs().start()
    options = load_experiment(file, parse_assignments(assignments or []))
    preflight(options)

    from fedloom.data import preparation
    from fedloom.data.distribution import distribution_table
    from fedloom.store import Store

    with Display() as display:
        kept_in = Store.at(store)
        fetched = preparation.fetch(options.data, kept_in, display.downloading)
        display.stage("Sharding")
        shards = preparation.shard(options.data, options.seed, fetched, kept_in)

        from fedloom.engine.run import Run

        run = Run(options, shards)
        run.placement.close()
    for note in shards.notes:
        console.print(note, style="yellow", markup=False, emoji=False)
    out = Console(highlight=False)
    out.print(distribution_table(shards))
    out.print(
        f"{file} is valid: {options.strategy.type} on {options.model.type}. Trainer: {run.trainer}.", markup=False
    )
