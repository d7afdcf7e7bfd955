"""Ctrl-C and SIGTERM unwind a command alike, so that it closes what it opened."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from types import FrameType

import typer

from fedloom.cli.logs import console


class Terminated(KeyboardInterrupt):
    pass


def unwind_on_sigterm() -> None:
    def terminate(number: int, frame: FrameType | None) -> None:
        raise Terminated

    signal.signal(signal.SIGTERM, terminate)


@contextlib.contextmanager
def stoppable(farewell: Callable[[], str]) -> Iterator[None]:
    """Either signal ends the command with the farewell, and the exit code that a shell would report."""
    unwind_on_sigterm()
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception | SystemExit):
            raise
        console.print(farewell())
        # Inside a flow, Prefect raises a SIGTERM of its own.
        raise typer.Exit(128 + (signal.SIGINT if type(error) is KeyboardInterrupt else signal.SIGTERM)) from None
