"""Keeping files from the machine's other accounts."""

import contextlib
import os
import stat
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

from fedloom.core.errors import InputError

_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_OWNER_ONLY_ACL = struct.pack("<I" + "HHi" * 3, 2, 0x01, 0o7, -1, 0x04, 0, -1, 0x20, 0, -1)
"""The access control list `user::rwx, group::---, other::---`, as Linux stores it."""


def make_private(home: Path, contents: Iterable[str]) -> None:
    """Close a home to other accounts, with what matches these patterns in it and whatever is made there later."""
    status = home.stat()
    if not status.st_mode & _OTHERS:
        _pass_on_privacy(home)
        return
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
        raise InputError(
            f"The home {home} is shared with other accounts, who could read your runs and use your servers. "
            f"Set FEDLOOM_HOME to a folder of your own, such as {home / 'mine'}."
        )
    for pattern in contents:
        for path in home.glob(pattern):
            close_tree(path)
    _pass_on_privacy(home)
    home.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)


def close_to_others(file: int) -> None:
    """If this descriptor is of a plain file, as redirected output is, let only its owner read that file."""
    status = os.fstat(file)
    if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
        os.fchmod(file, stat.S_IMODE(status.st_mode) & ~_OTHERS)


def close_tree(path: Path) -> None:
    """Close a file, or a folder and all in it, to other accounts. Links are not followed."""
    # A file may go meanwhile, or be another's. The home's own mode still keeps others from it.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            return
        path.chmod(stat.S_IMODE(mode) & ~_OTHERS)
        if stat.S_ISDIR(mode):
            _pass_on_privacy(path)
            for child in path.iterdir():
                close_tree(child)


def _pass_on_privacy(folder: Path) -> None:
    """Have what any process makes in a folder be private. A umask would also hold for a store that a lab shares."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Not every file system has such lists.
            os.setxattr(folder, "system.posix_acl_default", _OWNER_ONLY_ACL)
