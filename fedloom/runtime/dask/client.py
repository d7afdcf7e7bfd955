"""Dask's client: connecting, checking that a cluster fits a run, and recovering from the loss of its parts."""

import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Iterator
from pathlib import Path

import dask
from distributed import Client, KilledWorker
from distributed.client import ClosedClientError
from distributed.comm.core import CommClosedError, FatalCommClosedError
from distributed.comm.core import connect as open_connection

from fedloom.core.errors import InputError, RunError, StateLost
from fedloom.core.retry import retry_timeout_s
from fedloom.data.shards import MANIFEST, Shards
from fedloom.runtime.addresses import UNIX
from fedloom.runtime.dask.executor import SETTINGS, DaskExecutor
from fedloom.storage.store import Store

log = logging.getLogger(__name__)

_SHORTEST_WAIT_S = 60


def connect(scheduler: str) -> Client:
    dask.config.set(SETTINGS)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client = Client(scheduler, set_as_default=False, timeout=_SHORTEST_WAIT_S)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(_cannot_connect(scheduler, error)) from None
    # How long it tries to reconnect. As an argument, it would be spent on a wrong certificate too.
    client._timeout = max(retry_timeout_s(), _SHORTEST_WAIT_S)
    return client


def check_versions(executor: DaskExecutor) -> None:
    """Refuse a cluster with another fedloom, and warn of one with another torch or numpy."""

    # Local, so that it travels as code and runs where there is no fedloom.
    def versions() -> dict[str, str]:
        from importlib import metadata

        try:
            import fedloom

            return {"fedloom": fedloom.__version__} | {name: metadata.version(name) for name in ("torch", "numpy")}
        except ImportError:
            return {}

    executor.workers()
    cluster = executor.client.run(versions, on_error="ignore")
    cluster["the scheduler"] = executor.client.run_on_scheduler(versions)
    for package, ours in versions().items():
        theirs = {name: found.get(package, "none") for name, found in sorted(cluster.items())}
        others = ", ".join(f"{name} has {version}" for name, version in theirs.items() if version != ours)
        if others:
            if package == "fedloom":
                raise InputError(f"This is fedloom {ours}, but in Dask's cluster {others}. Install the same on each.")
            log.warning("This is %s %s, but in Dask's cluster %s. Results may differ.", package, ours, others)


def require_workers_see_store(shards: Shards, store: Store, executor: DaskExecutor) -> None:
    """Refuse a store that is a folder which some worker cannot see."""
    if not store.is_local:
        return
    sees = executor.client.run(Path(shards.url, MANIFEST).is_file, on_error="ignore")
    blind = sorted(worker for worker, does in sees.items() if not does)
    if blind:
        raise InputError(
            f"The store {store.url} is a folder that the workers {', '.join(blind)} cannot see. "
            "Give --store an s3:// address, or a folder that every machine has at the same path."
        )


@contextlib.contextmanager
def losses_as_state_lost(client: Client, stop: threading.Event) -> Iterator[None]:
    """Raise StateLost where Dask gives a task up: after too many workers died on it, or the scheduler was lost."""
    try:
        yield
    except KilledWorker as error:
        deaths = error.allowed_failures + 1
        raise StateLost(f"{deaths} workers died on one task, perhaps for lack of memory.") from error
    except (concurrent.futures.CancelledError, ClosedClientError, OSError) as error:
        is_not_dasks = isinstance(error, OSError) and not isinstance(error, CommClosedError)
        if stop.is_set() or (is_not_dasks and client.status == "running"):
            raise
        if client.status == "connecting":
            log.warning("Dask's scheduler does not answer. Waiting for it, for up to %g s.", client._timeout)
        while client.status == "connecting":
            if stop.wait(0.5):
                raise
            _raise_if_refused(client)
        if client.status != "running":
            raise RunError("Dask's scheduler is gone. Start it, or raise FEDLOOM_PATIENCE_S.") from error
        raise StateLost("Dask has lost the run's tasks.") from error


def _raise_if_refused(client: Client) -> None:
    """Raise RunError if the scheduler is gone for good or has a wrong certificate. Dask would go on retrying."""
    scheduler = str(client.scheduler.address if client.scheduler else None)

    async def dial() -> None:
        connection = await open_connection(scheduler, timeout=1, **client.connection_args)
        connection.abort()

    try:
        client.sync(dial, callback_timeout=5)
    except FatalCommClosedError as error:
        raise RunError(_cannot_connect(scheduler, error)) from None
    except OSError:
        return


def _cannot_connect(scheduler: str, error: Exception) -> str:
    cause = " ".join(str(each) for each in (error, error.__cause__) if each)
    advice = "" if scheduler.startswith(UNIX) else "Check the address and the TLS settings: "
    return f"Cannot connect to Dask's scheduler at {scheduler}. {advice}{cause}"
