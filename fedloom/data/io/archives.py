"""Zip and tar archives, unpacked once into the cache, within the limits and never outside their folder."""

import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from lzma import LZMAError
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from fedloom.core.errors import DiskFull, InputError, explain_full_disk
from fedloom.data.io import limits
from fedloom.data.io.files import File, build_once, cache_folder, is_junk

_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
# zipfile raises RuntimeError for a password, and its subclass NotImplementedError for an unknown method.
_UNREADABLE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, LZMAError, EOFError, RuntimeError, OSError)


def is_archive(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def unpack(archive: File, sha256: str) -> Path:
    """Unpack an archive and return its folder, or the one folder at its top if it has nothing else."""
    folder = build_once(cache_folder("archives") / sha256, lambda temporary: _unpack(archive, temporary))
    top = list(folder.iterdir())
    return top[0] if len(top) == 1 and top[0].is_dir() else folder


def _unpack(archive: File, folder: Path) -> None:
    members = _zip_members if archive.name.lower().endswith(".zip") else _tar_members
    packed = archive.path.stat().st_size
    total = 0
    try:
        for files, (name, size, content) in enumerate(members(archive), 1):
            # Read as Windows would, so that backslashes and drive letters are caught everywhere.
            path = PureWindowsPath(name)
            if path.anchor or ".." in path.parts or content is None:
                raise InputError(
                    f"{archive} holds {name}, which is a link or leads outside the archive. "
                    "Pack it again with plain files only."
                )
            total += size
            limits.check_expansion(archive.origin, packed, total)
            limits.check_size(f"{archive}/{name}", size, limits.FILE_BYTES)
            limits.check_listing(archive.origin, files, len(path.parts) - 1)
            if not is_junk(path.as_posix()):
                target = folder.joinpath(*path.parts)
                with explain_full_disk(cache_folder("archives")):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("xb") as copy:
                        shutil.copyfileobj(content, copy)
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"{archive} holds {name} twice. Pack it again.") from None
    except DiskFull:
        raise
    except _UNREADABLE as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{archive} is truncated, damaged or locked ({cause}). Copy or download it again.") from None


def _zip_members(file: File) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    with zipfile.ZipFile(file.path) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(("/", "\\")):
                with archive.open(member) as content:
                    is_link = stat.S_ISLNK(member.external_attr >> 16)
                    yield member.filename, member.file_size, None if is_link else content


def _tar_members(file: File) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    class Header(tarfile.TarInfo):
        def _proc_member(self, archive: tarfile.TarFile) -> Any:
            """Check a header's size before tarfile reads a long name or other attributes whole."""
            limits.check_expansion(file.origin, packed, self.offset + self.size)
            return super()._proc_member(archive)  # type: ignore[misc]

    packed = file.path.stat().st_size
    with tarfile.open(file.path, tarinfo=Header) as archive:
        for member in archive:
            if not member.isdir():
                yield member.name, member.size, archive.extractfile(member) if member.isfile() else None
        # tarfile stops in silence at a missing header, so a cut between two members would lose the rest.
        assert archive.fileobj is not None
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("its end is missing")
