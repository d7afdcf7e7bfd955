"""The database of a Prefect server that we start.

It is in SQLite's WAL mode, whose shared memory serves one machine only, and the server writes it all the time.
"""

import contextlib
import logging
import math
import os
import tempfile
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from fedloom.core.environment import make_folder, writable_home
from fedloom.storage.turns import InUse, turn_at

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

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


def dropping_unstored_logs(app: "ASGIApp") -> "ASGIApp":
    """Wrap the server so that it drops log lines which it cannot store, as on a full disk.

    Prefect's client would print an error for each batch, and no setting stops it.
    """

    async def answer(scope: "Scope", receive: "Receive", send: "Send") -> None:
        async def send_as_stored(message: "Message") -> None:
            if message.get("status") == HTTPStatus.INTERNAL_SERVER_ERROR:
                message = {**message, "status": HTTPStatus.ACCEPTED}
            await send(message)

        await app(scope, receive, send_as_stored if scope.get("path") == "/api/logs/" else send)

    return answer
