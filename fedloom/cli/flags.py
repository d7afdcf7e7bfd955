"""The arguments and flags that commands share. Flags say where and how loudly, never what is run."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Level(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


_LOGS = "Logging"

File = Annotated[Path, Argument(help="An experiment's options, in YAML or JSON.", show_default=False)]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change an option, such as train.epochs=2.")
]
Workers = Annotated[int | None, Option(min=1, help="Local Dask workers.", show_default="one per core or GPU")]
Device = Annotated[str, Option(envvar="FEDLOOM_DEVICE", help="cpu or cuda.")]
StoreUrl = Annotated[
    str | None,
    Option("--store", envvar="FEDLOOM_STORE", metavar="URL", help="A folder or s3:// for shards and checkpoints."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
LogLevel = Annotated[Level, Option(help="Of the driver.", rich_help_panel=_LOGS)]
LogFile = Annotated[Path | None, Option(help="Write the driver's log here.", rich_help_panel=_LOGS)]
WorkerLogLevel = Annotated[Level, Option(help="Of the workers.", rich_help_panel=_LOGS)]
WorkerLogFile = Annotated[Path | None, Option(help="Write the workers' log here.", rich_help_panel=_LOGS)]
