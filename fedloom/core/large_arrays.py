"""Keeping large arrays, such as a model's weights, in temporary files that are mapped into memory.

Such an array takes no memory until it is read, the system can drop what was read, and processes share one copy.
"""

import atexit
import contextlib
import ctypes
import functools
import pickle
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from filelock import FileLock, Timeout

from fedloom.core.errors import explain_full_disk
from fedloom.core.numeric import Array, read_only

T = TypeVar("T")

_LARGE_BYTES = 2**24
_NUMBERS_PER_BLOCK = 2**18
_FOLDERS = "fedloom-arrays-"

_files: dict[int, Path] = {}
"""The file of each living array that `on_disk_if_large` has made, by the array's id."""


def is_large(size: int) -> bool:
    """Whether an array of this many bytes is worth the trouble of avoiding its copies."""
    return size >= _LARGE_BYTES


def blocks(length: int) -> Iterator[slice]:
    """A vector's consecutive parts. Arithmetic on each in turn makes no temporary as large as the vector."""
    return (slice(start, start + _NUMBERS_PER_BLOCK) for start in range(0, length, _NUMBERS_PER_BLOCK))


def on_disk_if_large(array: Array) -> Array:
    """A read-only copy of a large array, in a file. A small array is returned as it is."""
    if not is_large(array.nbytes) or array.dtype.hasobject or id(array) in _files:
        return array
    file = _write(np.ascontiguousarray(array).data, temporary_folder())
    copy = read_only(map_file(file).view(array.dtype).reshape(array.shape))
    _files[id(copy)] = file
    weakref.finalize(copy, lambda key: _files.pop(key).unlink(missing_ok=True), id(copy))
    return copy


def snapshot(given: Array) -> Array:
    """A read-only array with these values. It is a copy, on disk if large, where the caller could still change them."""
    array = np.asarray(given)
    if not array.flags.writeable:
        return array
    stored = on_disk_if_large(array)
    if stored is array:
        return read_only(array.copy())
    return stored


class _File(NamedTuple):
    path: Path
    is_lent: bool
    """Whether the file belongs to an array of the sender's. If not, the receiver removes it."""

    def open(self) -> Array:
        array = map_file(self.path)
        if not self.is_lent:
            self.path.unlink()
        return array


@dataclass(frozen=True)
class Parcel(Generic[T]):
    """A pickled value whose large arrays lie in files, for any process of this machine to open, once."""

    pickled: bytes
    buffers: list[pickle.PickleBuffer | _File]

    @classmethod
    def of(cls, value: T, folder: Path, dumps: Callable[..., bytes] = pickle.dumps) -> "Parcel[T]":
        """Pack a value. Keep it until the parcel is opened: an array that is on disk already is not written again."""
        buffers: list[pickle.PickleBuffer | _File] = []

        def add(buffer: pickle.PickleBuffer) -> None:
            view = memoryview(buffer)
            if not is_large(view.nbytes):
                buffers.append(buffer)
                return
            lent = _files.get(id(view.obj))
            if lent:
                buffers.append(_File(lent, is_lent=True))
            else:
                buffers.append(_File(_write(buffer.raw(), folder), is_lent=False))

        return cls(dumps(value, protocol=5, buffer_callback=add), buffers)

    def open(self) -> T:
        buffers = [each.open() if isinstance(each, _File) else each for each in self.buffers]
        return pickle.loads(self.pickled, buffers=buffers)  # type: ignore[no-any-return]


def spill_to_disk(value: T) -> T:
    """A copy of a value, whose large arrays take no memory until they are next used."""
    return Parcel.of(value, temporary_folder()).open()


def map_file(file: Path) -> Array:
    """A file's bytes. They outlive the file's removal, and writing to them leaves the file as it is."""
    import torch  # NumPy's mappings each hold a file descriptor, of which a process may have only a thousand.

    return torch.from_file(str(file), shared=False, size=file.stat().st_size, dtype=torch.uint8).numpy()


def hand_back_freed_memory() -> None:
    """Return freed memory to the system. glibc keeps blocks of up to 32 MB, and a deep model is many of those."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


@functools.cache
def temporary_folder() -> Path:
    """This process's folder for the files. Making it removes those that killed processes have left."""
    for left in Path(tempfile.gettempdir()).glob(f"{_FOLDERS}*/in-use"):
        with contextlib.suppress(Timeout, OSError), FileLock(left.with_name("lock"), blocking=False):
            shutil.rmtree(left.parent)
    folder = Path(tempfile.mkdtemp(prefix=_FOLDERS))
    until_exit = contextlib.ExitStack()
    until_exit.callback(shutil.rmtree, folder, ignore_errors=True)
    until_exit.enter_context(FileLock(folder / "lock", thread_local=False))
    atexit.register(until_exit.close)
    (folder / "in-use").touch()  # After the lock, so that no other process takes the folder for a leftover.
    return folder


def _write(content: memoryview, folder: Path) -> Path:
    file = folder / uuid.uuid4().hex
    try:
        with explain_full_disk(f"{folder.parent} (TMPDIR)"):
            file.write_bytes(content)
    except BaseException:
        file.unlink(missing_ok=True)
        raise
    return file
