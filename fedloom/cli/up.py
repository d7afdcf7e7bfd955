"""The command `fedloom up`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedloom.api.console import console
from fedloom.cli import flags
from fedloom.cli.terminal import print_fields, unwind_on_sigterm
from fedloom.core.environment import home
from fedloom.core.permissions import close_to_others

_PORTS = "Ports (0 takes any that is free)"
Port = Annotated[int, typer.Option(min=0, max=65535, rich_help_panel=_PORTS)]
DaskPort = Annotated[
    int | None, typer.Option(min=0, max=65535, rich_help_panel=_PORTS, help="For a Dask client of your own, over TLS.")
]


def up(
    files: Annotated[
        list[Path] | None, typer.Argument(help="Sweep files, each served with its schedule.", show_default=False)
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE", help="Let runs from the UI load this module, .py file or module:function."),
    ] = None,
    workers: flags.Workers = None,
    device: flags.Device = "cpu",
    store: flags.StoreUrl = None,
    prefect_port: Port = 4200,
    mlflow_port: Port = 5000,
    dask_port: DaskPort = None,
) -> None:
    """Serve Prefect's and MLflow's pages, a Dask cluster and the deployments, until Ctrl-C."""
    from fedloom.flows.allowlist import ALLOWLIST
    from fedloom.flows.up import check_files, start_services
    from fedloom.runtime.addresses import DASK, MLFLOW, PREFECT, without_login
    from fedloom.runtime.dask.local_cluster import certificate_file
    from fedloom.runtime.keys import link
    from fedloom.runtime.runtime import require_device
    from fedloom.storage.store import Store
    from fedloom.sweeps.plan import plan_of

    require_device(device)
    files = list(dict.fromkeys(file.absolute() for file in files or []))
    sweeps = check_files(files)
    named = [reference for sweep in sweeps.values() for reference in plan_of(sweep).references()]
    os.environ[ALLOWLIST] = ",".join([os.environ.get(ALLOWLIST, ""), *(allow or []), *named])

    unwind_on_sigterm()
    console.print("Starting Prefect, MLflow and Dask…")
    ports = {PREFECT: prefect_port, MLFLOW: mlflow_port, DASK: dask_port}
    with (
        contextlib.suppress(KeyboardInterrupt),
        start_services(files, ports, workers, device, Store.at(store)) as services,
    ):
        close_to_others(sys.stdout.fileno())  # The links have the keys.
        prefect = services.prefect_pages
        dask = services.addresses[DASK]
        if DASK in services.ports:
            dask += f"  (and tls://127.0.0.1:{services.ports[DASK]}, with {certificate_file()})"
        lines = {
            "Prefect": link(prefect),
            "MLflow": link(without_login(services.addresses[MLFLOW])),
            "Dask": dask,
            "Logs": str(home() / "logs"),
        }
        print_fields(lines, 9)
        print("Start a run:")
        forms = {name: link(f"{prefect}/deployments/deployment/{id}/run") for name, id in services.deployments.items()}
        for name, sweep in sweeps.items():
            if sweep.schedule:
                forms[name] += f"  (and at '{sweep.schedule.cron}', {sweep.schedule.timezone})"
        print_fields(forms, max(map(len, forms)) + 2)
        print("Ready. Ctrl-C stops everything.", flush=True)
        try:
            services.watch()
        finally:
            console.print("Stopping…")
