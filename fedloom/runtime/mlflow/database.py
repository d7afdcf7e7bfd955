"""MLflow's SQLite database: taking turns at it, creating it, migrating it, and following a home that has moved."""

import contextlib
import logging
import re
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from alembic.util import CommandError
from mlflow.db import upgrade
from mlflow.store.db.utils import _get_latest_schema_revision
from sqlalchemy import make_url
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from fedloom.core.environment import make_folder
from fedloom.core.errors import InputError, RunError
from fedloom.core.retry import retry_timeout_s
from fedloom.storage.turns import InUse, turn_at

log = logging.getLogger(__name__)


@contextlib.contextmanager
def turn_if_sqlite(uri: str) -> Iterator[None]:
    """Keep other machines from a database that is a file. Turns are short, so the jobs of an array can share one."""
    name = make_url(uri).database if uri.startswith("sqlite:") else None
    if not name:
        yield
        return
    file = Path(name).resolve()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(turn_at(file, retry_timeout_s()))
        except InUse as error:
            raise RunError(
                f"{error}, and only one machine at a time can use it. Stop that process, "
                "or set MLFLOW_TRACKING_URI to a server, or FEDLOOM_HOME to a folder of this machine's own."
            ) from None
        # Opening the file makes NFS drop the pages that another machine has changed, for pooled connections too.
        # Only SQLite may do it: closing any other descriptor would drop this process's locks on the file.
        with contextlib.suppress(sqlite3.Error):
            sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True).close()
        yield


def taking_turns(app: ASGIApp, uri: str) -> ASGIApp:
    """MLflow's server, which has the database only while it answers a request."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.ExitStack() as stack:
            if scope["type"] == "http":
                await run_in_threadpool(stack.enter_context, turn_if_sqlite(uri))
            await app(scope, receive, send)

    return answer


def prepare_database(file: Path) -> None:
    """Make the database fit this MLflow and this folder. Hold the home's lock meanwhile."""
    revision = _revision(file)
    if revision != _get_latest_schema_revision():
        _migrate(file, revision)
    make_folder(file.with_name("artifacts"))
    _move_artifacts(file)


def _revision(file: Path) -> str | None:
    """The version of a database's schema, or None if it was never finished. MLflow adds an experiment last."""
    if not file.exists():
        return None
    with contextlib.closing(sqlite3.connect(file)) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if not {"alembic_version", "experiments"} <= tables:
            return None
        found = database.execute("SELECT version_num FROM alembic_version, experiments LIMIT 1").fetchone()
    return found[0] if found else None


def _migrate(file: Path, revision: str | None) -> None:
    # MLflow's migrations are not atomic, so they run on a draft, which then takes the database's place.
    draft = file.with_suffix(".draft")
    backup = file.with_suffix(f".{revision or 'unfinished'}.backup")
    for leftover in file.parent.glob(f"{draft.name}*"):
        leftover.unlink()
    if revision:
        shutil.copy(file, draft)
    try:
        upgrade.main([f"sqlite:///{draft}"], standalone_mode=False)
    except CommandError as error:
        draft.unlink()
        raise InputError(f"{file} was written by a later MLflow than this one ({error}). Upgrade MLflow.") from None
    if file.exists():
        shutil.copy(file, backup)
    draft.replace(file)
    if revision:
        log.warning("%s was migrated for this version of MLflow. Its backup is %s.", file, backup.name)


def _move_artifacts(file: Path) -> None:
    """Point the artifacts' paths at this home. MLflow's are absolute, so after a move they lead to the old one."""
    root = str(file.with_name("artifacts"))
    with contextlib.closing(sqlite3.connect(file, timeout=60)) as database, database:
        for experiment, old in database.execute("SELECT experiment_id, artifact_location FROM experiments").fetchall():
            found = re.fullmatch(r"(/.*/artifacts)(/\d+)?", old)
            if not found or found[1] == root:
                continue
            new = root + old.removeprefix(found[1])
            database.execute("UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", [new, experiment])
            runs = database.execute("SELECT run_uuid, artifact_uri FROM runs WHERE experiment_id = ?", [experiment])
            for run_id, folder in runs.fetchall():
                moved = f"{new}/{run_id}/artifacts"
                # Artifacts that did not come along stay where they are.
                if Path(moved).exists() or not Path(folder).exists():
                    database.execute("UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", [moved, run_id])
