"""Run records: for each run in the store, what `resume` needs beside its checkpoints."""

import contextlib
import dataclasses
import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from fedloom import __version__
from fedloom.core.errors import InputError, RunError
from fedloom.storage.lease import Lease
from fedloom.storage.store import Store

FORMAT = 3
"""The format of a run's whole folder: this record, its checkpoints and its tables."""
STARTING = "starting"
"""The folder of the leases of runs that have no record yet."""


class LaterFormat(InputError):
    """A stored run is in a format that only a later version of fedloom can read."""


@dataclass(frozen=True)
class RunRecord:
    """The content of a run's run.json: what it was started with, and whether it has ended."""

    run_id: str
    options: dict[str, Any]
    shards: str
    """The digest of the run's shards."""
    fingerprints: dict[str, str]
    """In formats 1 and 2, hashes of the user's modules and of a trace of devices. Later runs have code.json."""
    platform: dict[str, str]
    """The device and the versions that the run began with."""
    updated: float
    ended: bool = False
    has_personal_models: bool | None = None
    """Whether it has personal models that only its checkpoints hold, as in format 2. None in format 1."""

    def write(self, store: Store) -> None:
        record = {"format": FORMAT, "fedloom": __version__, **dataclasses.asdict(self)}
        run_folder(store, self.run_id).write("run.json", json.dumps(record, indent=1).encode())

    @classmethod
    def read(cls, store: Store, run_id: str) -> Self:
        folder = run_folder(store, run_id)
        record = json.loads(folder.read("run.json"))
        require_known_format(record, folder)
        return cls(**{field.name: record[field.name] for field in dataclasses.fields(cls) if field.name in record})


def run_folder(store: Store, run_id: str) -> Store:
    return store / f"runs/{run_id}"


def run_lease(store: Store, run_id: str) -> Lease:
    return Lease(run_folder(store, run_id), f"Run {run_id}")


@contextlib.contextmanager
def protected_from_cleaning(store: Store) -> Iterator[None]:
    """Tell `fedloom clean` that a run is about to use some shards, until its record can say which."""
    name = f"{STARTING}/{uuid.uuid4().hex}"
    try:
        with Lease(store / name, "A new run"):
            yield
    finally:
        with contextlib.suppress(OSError, InputError, RunError):  # It is released, so it does no harm if it stays.
            store.remove(name)


def require_known_format(record: dict[str, Any], where: Store) -> None:
    if record["format"] > FORMAT:
        raise LaterFormat(f"{where.url} was written by fedloom {record['fedloom']}. Upgrade fedloom to open it.")


def find_run(store: Store, run_id: str) -> RunRecord:
    """The record of the run with this id, or of the one run whose id begins with it."""
    matches = run_ids(store, run_id) if run_id else []
    if len(matches) > 1:
        raise InputError(f"{len(matches)} runs start with {run_id}. Give more of the id.")
    if not matches:
        raise InputError(f"There is no run {run_id} in {store.url}. Give the --store that it was run with.")
    return RunRecord.read(store, matches[0])


def latest_run(store: Store, or_ended: bool) -> RunRecord:
    """The latest run that has not ended and is not running; failing that, if `or_ended`, the latest that has."""
    records = []
    for run_id in run_ids(store):
        # A lab's store may hold runs of a later fedloom.
        with contextlib.suppress(LaterFormat):
            records.append(RunRecord.read(store, run_id))
    for record in sorted(records, key=lambda record: (record.ended, -record.updated)):
        if (or_ended or not record.ended) and not run_lease(store, record.run_id).holder():
            return record
    raise InputError(f"{store.url} has no run to continue. To extend one that has ended, add --set stop.rounds=N.")


def run_ids(store: Store, prefix: str = "") -> list[str]:
    """The ids of the store's runs that begin with `prefix`."""
    runs = store / "runs"
    return [name for name in runs.names() if name.startswith(prefix) and runs.exists(f"{name}/run.json")]
