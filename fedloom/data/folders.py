"""Cached folders that appear whole or not at all, however many processes want them at once."""

import errno
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from fedloom.errors import RunError
from fedloom.home import home


def cache_folder(kind: str) -> Path:
    return home() / "cache" / kind


def built_once(
    folder: Path, build: Callable[[Path], object], is_whole: Callable[[Path], bool] = Path.is_dir
) -> Path:
    """Unless `folder` is whole, have `build` fill an empty draft, which then takes its place."""
    if is_whole(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = folder.with_name(f".{folder.name}.draft")
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if is_whole(folder):
            return folder
        shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
        try:
            draft.mkdir()
            build(draft)
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise RunError(f"The disk that holds {folder.parent} is full. Free some space.") from error
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder
