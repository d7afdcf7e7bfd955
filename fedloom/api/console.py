"""Where progress and warnings are shown: in a terminal, or under a notebook's cell."""

import logging
import sys

from rich.console import Console


def in_notebook() -> bool:
    """Whether this process is a notebook's kernel."""
    ipython = sys.modules.get("IPython")
    if ipython is None:
        return False
    return hasattr(ipython.get_ipython(), "kernel")


# A notebook paints stderr red, and would put each line of Rich's own HTML in a box of its own.
console = Console(stderr=not in_notebook(), force_jupyter=False, highlight=False, soft_wrap=True)


class ToConsole(logging.Handler):
    """A log handler that prints to fedloom's console, so that a progress bar stays whole."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else "dim"
        console.print(self.format(record), style=style, markup=False, emoji=False)


def show_warnings() -> None:
    """Show fedloom's log, unless the program has set up logging itself. Prefect's handler would hide it."""
    logger = logging.getLogger("fedloom")
    handlers = [*logger.handlers, *logging.root.handlers]
    if all(type(each).__module__.startswith("prefect.") for each in handlers):
        logger.addHandler(ToConsole())
