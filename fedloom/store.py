"""The one place where shards, checkpoints and tables are kept: a folder, or a prefix on S3."""

import errno
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import fsspec

from fedloom.errors import InputError, RunError
from fedloom.home import home, switch_telemetry_off
from fedloom.patience import patiently

T = TypeVar("T")


def filesystem(url: str) -> Any:
    """The fsspec file system of a local path or an s3:// address."""
    if not url.startswith("s3://"):
        return fsspec.filesystem("file")
    switch_telemetry_off()
    # With a listings cache, `exists` would miss keys that another process has written.
    return fsspec.filesystem("s3", use_listings_cache=False)


@dataclass(frozen=True)
class Store:
    """Named blobs under `url`. A blob appears whole or not at all."""

    url: str

    @classmethod
    def at(cls, url: str | None = None) -> Self:
        """The store at `url`, by default FEDLOOM_STORE or else a folder in the home."""
        url = url or os.environ.get("FEDLOOM_STORE") or str(home() / "store")
        if url.startswith("s3://"):
            return cls(url.rstrip("/"))
        folder = url.removeprefix("file://")
        if "://" in folder:
            raise InputError(f"The store must be a folder or an s3:// address, not {url.split('://')[0]}://.")
        return cls(str(Path(folder).expanduser().absolute()))

    @property
    def is_local(self) -> bool:
        return not self.url.startswith("s3://")

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.url}/{name}")

    def read(self, name: str) -> bytes:
        return bytes(self._call(lambda fs, path: fs.cat_file(path), name))

    def exists(self, name: str) -> bool:
        return bool(self._call(lambda fs, path: fs.exists(path), name))

    def names(self) -> list[str]:
        """The blobs and folders directly under this store, sorted."""
        try:
            paths = self._call(lambda fs, path: fs.ls(path, detail=False), "")
        except FileNotFoundError:
            return []
        names = (path.rstrip("/").rsplit("/", 1)[-1] for path in paths)
        return sorted(name for name in names if not name.startswith("."))

    def write(self, name: str, content: bytes) -> None:
        if self.is_local:
            self._call(lambda _, path: _publish(Path(path), content, os.replace), name)
        else:
            self._call(lambda fs, path: fs.pipe_file(path, content), name)

    def create(self, name: str, content: bytes) -> bool:
        """Write `name` unless it exists, and say whether this call did. Of racing calls, one wins."""
        try:
            if self.is_local:
                self._call(lambda _, path: _publish(Path(path), content, os.link), name)
            else:
                self._call(lambda fs, path: fs.pipe_file(path, content, mode="create"), name)
        except OSError as error:
            # s3fs reports a key that exists as EINVAL.
            if isinstance(error, FileExistsError) or error.errno == errno.EINVAL:
                return False
            raise
        return True

    def remove(self, name: str) -> None:
        """Remove a blob or a whole folder, if it is there."""
        try:
            self._call(lambda fs, path: fs.rm(path, recursive=True), name)
        except FileNotFoundError:
            return

    def put_file(self, name: str, source: Path) -> None:
        """Copy a large local file in. Readers must wait for a manifest written after it."""
        if self.is_local:
            Path(self.url, name).parent.mkdir(parents=True, exist_ok=True)
        self._call(lambda fs, path: fs.put_file(str(source), path), name)

    def get_file(self, name: str, target: Path) -> None:
        self._call(lambda fs, path: fs.get_file(path, str(target)), name)

    def _call(self, operation: Callable[[Any, str], T], name: str) -> T:
        fs, path = filesystem(self.url), f"{self.url}/{name}".rstrip("/")
        try:
            if self.is_local:
                return operation(fs, path)
            return patiently(lambda: operation(fs, path), f"The store {self.url}", _is_outage)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise RunError(f"The disk that holds {self.url} is full. Free some space.") from error
            raise


def _publish(path: Path, content: bytes, move: Callable[[Path, Path], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        move(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _is_outage(error: BaseException) -> bool:
    from botocore.exceptions import ConnectionError as Unreachable
    from botocore.exceptions import HTTPClientError

    busy = isinstance(error, OSError) and error.errno in (errno.EBUSY, errno.EIO, errno.EREMOTEIO)
    return busy or isinstance(error, Unreachable | HTTPClientError | ConnectionError | TimeoutError)
