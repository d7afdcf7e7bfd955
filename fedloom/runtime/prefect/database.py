"""The database of a Prefect server that we start.

It is in SQLite's WAL mode, whose shared memory serves one machine only, and the server writes it all the time.
"""

import contextlib
import logging
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fedloom.core.environment import make_folder, writable_home
from fedloom.storage.turns import InUse, turn_at

log = logging.getLogger(__name__)

_DATABASE = "prefect.db"


@contextlib.contextmanager
def prefect_folder() -> Iterator[Path]:
    """The folder for a server's files: the home's, or a temporary one while another machine uses that."""
    folder = writable_home() / "prefect"
    make_folder(folder)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(turn_at(folder / _DATABASE, patience_s=0))
        except InUse as error:
            log.warning("%s, so Prefect keeps no record of this session. Its results go to MLflow as usual.", error)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedloom-prefect-")))
        yield folder


@contextlib.contextmanager
def holding_database() -> Iterator[None]:
    """In the server: keep this machine's turn, even while the parent is suspended, and end at once if it is lost."""
    with turn_at(Path(os.environ["PREFECT_HOME"], _DATABASE), math.inf, on_loss=lambda: os._exit(1)):
        yield
