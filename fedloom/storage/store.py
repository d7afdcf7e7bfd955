"""The store, which keeps shards, checkpoints and tables in a folder or under a prefix on S3."""

import errno
import functools
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import fsspec

from fedloom.core.environment import bypass_proxy_for_loopback, home, make_folder, switch_telemetry_off
from fedloom.core.errors import InputError, explain_full_disk
from fedloom.core.retry import retry
from fedloom.storage.failures import (
    S3_BUSY,
    NotImplementedByServer,
    NotRemoved,
    bucket_of,
    explain_local,
    explain_s3,
    is_outage,
)

T = TypeVar("T")
log = logging.getLogger(__name__)

_KEYS_PER_REQUEST = 1000


def filesystem(url: str) -> Any:
    """The fsspec file system of a local path or an s3:// address."""
    if not url.startswith("s3://"):
        return fsspec.filesystem("file")
    switch_telemetry_off()
    bypass_proxy_for_loopback()
    # With a listings cache, `exists` would miss keys that another process has written.
    # Left to botocore, a server that is down would go unmentioned for many seconds of retries.
    return fsspec.filesystem("s3", use_listings_cache=False, config_kwargs={"retries": {"total_max_attempts": 2}})


@dataclass(frozen=True)
class Store:
    """A set of named blobs under `url`. Writes are atomic, and calls are retried while S3 is down."""

    url: str

    @classmethod
    def at(cls, url: str | os.PathLike[str] | None = None) -> Self:
        """The store at `url`, by default FEDLOOM_STORE or else a folder in the home."""
        url = os.fspath(url or os.environ.get("FEDLOOM_STORE") or home() / "store")
        if url.startswith("s3://"):
            bucket = url.removeprefix("s3://").partition("/")[0]
            if not bucket or ":" in bucket or "@" in bucket or "?" in url:
                raise InputError(
                    "Write the store as s3://bucket/prefix and no more, since it is recorded in MLflow. Give the keys "
                    "in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and the server in AWS_ENDPOINT_URL."
                )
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

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self._call(lambda fs, path: fs.cat_file(path, start=start, end=end), name))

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

    def sizes(self) -> dict[str, int]:
        """The size of every blob at any depth, including temporary files that a killed writer has left."""
        root = filesystem(self.url)._strip_protocol(self.url)
        return {path.removeprefix(f"{root}/"): details["size"] for path, details in self.find().items()}

    def find(self) -> dict[str, dict[str, Any]]:
        """The file system's details of every blob at any depth, by full path."""
        return dict(self._call(lambda fs, path: fs.find(path, detail=True), ""))

    def write(self, name: str, content: bytes) -> None:
        if self.is_local:
            self._call(lambda _, path: _write_atomically(Path(path), content, os.replace), name)
        else:
            self._call(lambda fs, path: fs.pipe_file(path, content), name)

    def create(self, name: str, content: bytes) -> bool:
        """Write `name` unless it exists. Of racing calls with different contents, one wins and returns True."""
        self._require_conditional_writes()
        # A blob that exists may be our own write, repeated because an outage swallowed the answer.
        return self._write_if_absent(name, content) or self.read(name) == content

    def _write_if_absent(self, name: str, content: bytes) -> bool:
        try:
            if self.is_local:
                self._call(lambda _, path: _write_atomically(Path(path), content, _link), name)
            else:
                self._call(lambda fs, path: fs.pipe_file(path, content, mode="create"), name)
        except FileExistsError:
            return False
        except NotImplementedByServer:
            raise _no_conditional_writes(self.url) from None
        return True

    def _require_conditional_writes(self) -> None:
        """Test the server, since some ignore If-None-Match in silence."""
        if self.is_local:
            return
        probe = f".{uuid.uuid4().hex}"
        self.write(probe, b"")
        try:
            if self._write_if_absent(probe, b""):
                raise _no_conditional_writes(self.url)
        finally:
            self.discard(probe)

    def remove(self, name: str) -> bool:
        """Remove a blob or a whole folder, if it is there. Raises NotRemoved if any of it stays.

        Returns whether its space is free, which it is not in a bucket that keeps earlier versions.
        """
        operation = _remove_file if self.is_local else _remove_keys
        return self._call(operation, name)

    def discard(self, name: str) -> bool:
        """Remove what nothing needs any more, and return whether it is gone. If it stays, it only takes space."""
        try:
            self.remove(name)
        except NotRemoved as error:
            log.debug("%s", error)
            _warn_of_litter(self.url if self.is_local else bucket_of(self.url))
            return False
        return True

    def put_file(self, name: str, source: Path) -> None:
        """Copy a large local file in."""
        if self.is_local:
            self._call(lambda _, path: _write_atomically(Path(path), source, os.replace), name)
        else:
            self._call(lambda fs, path: fs.put_file(str(source), path), name)

    def get_file(self, name: str, target: Path) -> None:
        """Copy a large blob out."""
        self._call(lambda fs, path: fs.get_file(path, str(target)), name, writes_to=target.parent)

    def _call(self, operation: Callable[[Any, str], T], name: str, writes_to: Path | None = None) -> T:
        """Run `operation(file system, path)`, retrying through an outage and explaining its errors."""
        fs = filesystem(self.url)
        path = f"{self.url}/{name}".rstrip("/")

        def attempt() -> T:
            try:
                with explain_full_disk(writes_to or self.url):
                    return operation(fs, path)
            except Exception as error:
                explain = explain_local if self.is_local else explain_s3
                explained = explain(error, path)
                if explained:
                    raise explained from error
                raise

        if self.is_local:
            return attempt()
        return retry(attempt, f"The store {bucket_of(self.url)}", is_outage)


@contextmanager
def temporary_path(folder: Path) -> Iterator[Path]:
    """A hidden path in `folder` to write a file to. The file is removed at the end, unless it has been renamed."""
    make_folder(folder)
    path = folder / f".{uuid.uuid4().hex}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def _write_atomically(path: Path, content: bytes | Path, move: Callable[[Path, Path], None]) -> None:
    with temporary_path(path.parent) as temporary:
        if isinstance(content, Path):
            shutil.copyfile(content, temporary)
        else:
            temporary.write_bytes(content)
        with temporary.open("ab") as file:
            os.fsync(file.fileno())
        move(temporary, path)


def _remove_file(fs: Any, path: str) -> bool:
    # Another process may be removing the same folder.
    while os.path.lexists(path):
        try:
            if Path(path).is_dir() and not Path(path).is_symlink():
                shutil.rmtree(path)
            else:
                Path(path).unlink()
        except FileNotFoundError:
            continue
        except OSError as error:
            raise NotRemoved(f"Cannot remove {path}: {error.strerror}.") from error
    return True


def _remove_keys(fs: Any, path: str) -> bool:
    """Remove the keys under a path of S3, and return whether their space is free.

    s3fs's own `rm` ignores the keys that the server refuses to delete.
    """
    bucket = fs.split_path(path)[0]
    keys = [{"Key": found.removeprefix(f"{bucket}/")} for found in fs.find(path)]
    is_freed = True
    for start in range(0, len(keys), _KEYS_PER_REQUEST):
        batch = keys[start : start + _KEYS_PER_REQUEST]
        try:
            answer = fs.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": batch})
        except PermissionError as error:
            raise NotRemoved(f"Cannot remove {path}: {error}") from error
        for refusal in answer.get("Errors", []):
            message = f"Cannot remove s3://{bucket}/{refusal['Key']}: {refusal['Code']}."
            if refusal["Code"] in S3_BUSY:
                raise ConnectionError(message)
            raise NotRemoved(message)
        if any(deleted.get("DeleteMarker") for deleted in answer.get("Deleted", [])):
            is_freed = False
    return is_freed


@functools.cache
def _warn_of_litter(where: str) -> None:
    log.warning("%s does not let us remove files, so old checkpoints pile up there. No result is affected.", where)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS):
            raise InputError(
                f"The file system of {target.parent} has no hard links, which keep two processes from writing "
                "to one run. Give a --store on another file system."
            ) from None
        raise


def _no_conditional_writes(url: str) -> InputError:
    return InputError(
        f"The server of {bucket_of(url)} does not support conditional writes (If-None-Match), which keep two "
        "processes from writing to one run. Upgrade it, or give another --store."
    )
