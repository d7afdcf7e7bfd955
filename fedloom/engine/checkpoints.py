"""A run's checkpoints and tables, in its folder of the store.

checkpoints/<round>/          state.safetensors, state.json, and manifest.json, written last
tables/<round>-<table>.parquet   the rows since the checkpoint before
"""

import hashlib
import io
import json
import logging
from collections.abc import Iterator

import pandas as pd
import safetensors.numpy

from fedloom import __version__
from fedloom.engine.codec import decode, encode
from fedloom.engine.run import Run, Saved
from fedloom.engine.tables import history_table, uploads_table
from fedloom.records import FORMAT, require_known_format
from fedloom.store import Store

log = logging.getLogger(__name__)

_KEPT = 2


class Checkpoints:
    def __init__(self, folder: Store) -> None:
        self.folder = folder
        self._parts: list[int] = []

    @property
    def round(self) -> int:
        """Of the latest checkpoint that was begun or read."""
        return self._parts[-1] if self._parts else 0

    def save(self, run: Run) -> None:
        """Write the run's state, and the rows that it has made since the last call, a round or more ago."""
        round, ledger = run.state.round, run.collect()
        tables = {"history": history_table(ledger.history), "uploads": uploads_table(ledger.uploads)}
        for name, table in tables.items():
            self.folder.write(f"tables/{round:09}-{name}.parquet", table.to_parquet(index=False))
        self._parts = [*self._parts, round]

        checkpoint = self.folder / f"checkpoints/{round:09}"
        checkpoint.remove("manifest.json")
        tree, arrays = encode(run.snapshot())
        files = {"state.json": json.dumps(tree).encode(), "state.safetensors": safetensors.numpy.save(arrays)}
        for name, content in files.items():
            checkpoint.write(name, content)
        run.placement.save(checkpoint)
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        manifest = {"format": FORMAT, "fedloom": __version__, "sha256": hashes, "tables": self._parts}
        checkpoint.write("manifest.json", json.dumps(manifest).encode())

        kept = {f"{part:09}" for part in self._parts[-_KEPT:]}
        for name in set((self.folder / "checkpoints").names()) - kept:
            self.folder.remove(f"checkpoints/{name}")

    def latest(self) -> Saved | None:
        """The newest checkpoint that is whole. Rows after it are forgotten, and will be made again."""
        self._parts = []
        for name in reversed((self.folder / "checkpoints").names()):
            checkpoint = self.folder / f"checkpoints/{name}"
            try:
                manifest = json.loads(checkpoint.read("manifest.json"))
                require_known_format(manifest, checkpoint)
                files = {name: _read_checked(checkpoint, name, sha) for name, sha in manifest["sha256"].items()}
            except (FileNotFoundError, json.JSONDecodeError, _Damaged) as error:
                log.info("Passing over the checkpoint %s: %s", checkpoint.url, error)
                continue
            self._parts = manifest["tables"]
            arrays = safetensors.numpy.load(files["state.safetensors"])
            return Saved(decode(json.loads(files["state.json"]), arrays), checkpoint)
        return None

    def parts(self, table: str) -> Iterator[pd.DataFrame]:
        """The `history` or the `uploads` so far, piece by piece."""
        return (self._read_table(round, table) for round in self._parts)

    def history(self) -> pd.DataFrame:
        return history_table([row for part in self.parts("history") for row in part.to_dict("records")])

    def _read_table(self, round: int, table: str) -> pd.DataFrame:
        return pd.read_parquet(io.BytesIO(self.folder.read(f"tables/{round:09}-{table}.parquet")))


class _Damaged(Exception):
    pass


def _read_checked(checkpoint: Store, name: str, sha256: str) -> bytes:
    content = checkpoint.read(name)
    if hashlib.sha256(content).hexdigest() != sha256:
        raise _Damaged(f"{name} is damaged")
    return content
