"""fedloom run."""

from fedloom.cli import flags
from fedloom.cli.flags import Level


def run(
    file: flags.File,
    assignments: flags.Set = None,
    workers: flags.Workers = None,
    device: flags.Device = "cpu",
    store: flags.StoreUrl = None,
    as_json: flags.Json = False,
    log_level: flags.LogLevel = Level.warning,
    log_file: flags.LogFile = None,
    worker_log_level: flags.WorkerLogLevel = Level.warning,
    worker_log_file: flags.WorkerLogFile = None,
) -> None:
    """Run one experiment, as a Prefect flow on Dask, tracked in MLflow."""
    from fedloom.cli.launch import launch
    from fedloom.cli.logs import Logs
    from fedloom.options.loading import load_experiment
    from fedloom.options.overrides import parse_assignments
    from fedloom.options.preflight import preflight
    from fedloom.store import Store

    logs = Logs(log_level, log_file, worker_log_level, worker_log_file)
    logs.start()
    options = load_experiment(file, parse_assignments(assignments or []))
    preflight(options)
    launch(options, None, workers, device, Store.at(store), as_json, logs)
