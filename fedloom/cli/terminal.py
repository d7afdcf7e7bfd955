"""The terminal: where logs go, and how Ctrl-C and SIGTERM end a command."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType

import typer
from rich.console import Console
from rich.text import Text

from fedloom.api.console import ToConsole, console
from fedloom.core.errors import InputError

_CLEAN_UP_S = 60


def start_logs(
    level: int = logging.WARNING,
    file: Path | None = None,
    worker_level: int = logging.WARNING,
    worker_file: Path | None = None,
) -> None:
    """Route the driver's log and the workers', which forward their records to the driver."""
    logger = logging.getLogger("fedloom")
    logger.propagate = False
    logger.setLevel(min(level, worker_level))
    logger.handlers = [
        *_handlers(level, file, from_workers=False),
        *_handlers(worker_level, worker_file, from_workers=True),
    ]


def _handlers(level: int, file: Path | None, from_workers: bool) -> list[logging.Handler]:
    """The handlers of one log. With a file, the terminal still shows warnings."""
    message = "%(worker)s: %(message)s" if from_workers else "%(message)s"
    to_console = ToConsole(max(level, logging.WARNING) if file else level)
    to_console.setFormatter(logging.Formatter(message))
    handlers: list[logging.Handler] = [to_console]
    if file:
        try:
            to_file = logging.FileHandler(file, encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot write the log file {file}: {error.strerror}.") from None
        to_file.setLevel(level)
        to_file.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {message}"))
        handlers.append(to_file)
    for handler in handlers:
        handler.addFilter(lambda record: hasattr(record, "worker") == from_workers)
    return handlers


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that a command closes what it opened, as it does on Ctrl-C."""


def unwind_on_sigterm() -> None:
    """Make SIGTERM raise as Ctrl-C does, and make sure that either one ends the process."""

    def terminate(number: int, frame: FrameType | None) -> None:
        raise Terminated

    signal.signal(signal.SIGTERM, terminate)
    sys.unraisablehook = _repeat_lost_signal
    # This pipe hears of a signal whatever handler is set. Prefect sets its own inside a flow.
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    threading.Thread(target=_exit_if_stuck, args=[signals], daemon=True).start()


def _signal_of(error: BaseException | None) -> int:
    # Inside a flow, SIGTERM raises an exception of Prefect's own.
    return signal.SIGINT if type(error) is KeyboardInterrupt else signal.SIGTERM


def _repeat_lost_signal(lost: "sys.UnraisableHookArgs") -> None:
    """Send a signal again if its exception was lost.

    Python drops an exception that is raised inside a finalizer, and Dask runs one for every future.
    """
    if issubclass(lost.exc_type, Exception | SystemExit | GeneratorExit):
        sys.__unraisablehook__(lost)
    else:
        threading.Timer(0.1, os.kill, [os.getpid(), _signal_of(lost.exc_value)]).start()


def _exit_if_stuck(signals: int) -> None:
    """End the process if its clean-up hangs, as on a server that is down. That is as safe as SIGKILL."""
    while True:
        number = os.read(signals, 1)[0]
        if number in (signal.SIGINT, signal.SIGTERM):
            break
    time.sleep(_CLEAN_UP_S)
    os.write(2, f"The clean-up has not ended after {_CLEAN_UP_S} s. Stopping without it.\n".encode())
    os._exit(128 + number)


@contextlib.contextmanager
def stoppable(message: Callable[[], str]) -> Iterator[None]:
    """On Ctrl-C or SIGTERM, print `message()` and exit with the code that a shell would report."""
    unwind_on_sigterm()
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception | SystemExit):
            raise
        console.print(message())
        raise typer.Exit(128 + _signal_of(error)) from None


def print_fields(fields: Mapping[str, str], width: int, stderr: bool = False) -> None:
    """Print each value that is not empty, after its name."""
    out = Console(stderr=stderr, highlight=False, soft_wrap=True)
    for name, value in fields.items():
        if value:
            out.print(Text.assemble((f"  {name:{width}}", "dim"), value))
