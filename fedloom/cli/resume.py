"""fedloom resume."""

from typing import Annotated

import typer

from fedloom.cli import flags
from fedloom.cli.flags import Level
from fedloom.errors import InputError


def resume(
    run_id: Annotated[str | None, typer.Argument(help="Its id, or the start of it.", show_default="latest")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="stop.KEY=VALUE", help="Extend it, such as stop.rounds=200.")
    ] = None,
    workers: flags.Workers = None,
    device: flags.Device = "cpu",
    store: flags.StoreUrl = None,
    as_json: flags.Json = False,
    log_level: flags.LogLevel = Level.warning,
    log_file: flags.LogFile = None,
    worker_log_level: flags.WorkerLogLevel = Level.warning,
    worker_log_file: flags.WorkerLogFile = None,
) -> None:
    """Continue a run from its last checkpoint, by default the latest unfinished one."""
    from fedloom.cli.launch import launch
    from fedloom.cli.logs import Logs
    from fedloom.options.loading import load_experiment
    from fedloom.options.overrides import parse_assignments
    from fedloom.records import find_run, latest_run
    from fedloom.store import Store

    logs = Logs(log_level, log_file, worker_log_level, worker_log_file)
    logs.start()
    overrides, kept_in = parse_assignments(assignments or []), Store.at(store)
    if others := [key for key in overrides if key.partition(".")[0] != "stop"]:
        raise InputError(f"--set {others[0]}: a resumed run can change only stop. Start a new run instead.")
    record = find_run(kept_in, run_id) if run_id else latest_run(kept_in, or_ended=bool(overrides))
    launch(load_experiment(record.options, overrides), record.run_id, workers, device, kept_in, as_json, logs)
