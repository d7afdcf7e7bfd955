"""Ctrl-C and SIGTERM unwind a command alike, so that it closes what it opened."""

import signal
from types import FrameType


class Terminated(KeyboardInterrupt):
    pass


def unwind_on_sigterm() -> None:
    def terminate(number: int, frame: FrameType | None) -> None:
        raise Terminated

    signal.signal(signal.SIGTERM, terminate)


def exit_code(error: BaseException) -> int:
    """As a shell reports the signal. Inside a flow, Prefect raises a SIGTERM of its own."""
    return 128 + (signal.SIGINT if type(error) is KeyboardInterrupt else signal.SIGTERM)
