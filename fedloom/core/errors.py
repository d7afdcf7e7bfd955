"""Errors that are shown to the user without a traceback, and phrases for their messages."""

import difflib
import errno
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DISK_FULL = r"or disk is full|\(os error (28|122)\)|\[Errno (28|122)\]"
_LEAST_ROOM = 2**21


class InputError(ValueError):
    """An option or a file is wrong. Its one argument is the message, which names what is wrong and how to fix it."""


class RunError(RuntimeError):
    """A run cannot go on, for a reason outside its options."""


class StateLost(RunError):
    """A worker was lost with part of the run's state. The flow goes back to the latest checkpoint."""


class DiskFull(RunError):
    """There is no room to write. The one argument is the path or address that was being written."""

    def __str__(self) -> str:
        return f"The disk that holds {self.args[0]} is full. Free some space."


@contextmanager
def explain_full_disk(where: object = None) -> Iterator[None]:
    """Turn the system's, SQLite's or safetensors' report of a full disk into DiskFull."""
    try:
        yield
    except Exception as error:
        has_its_number = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if has_its_number or re.search(_DISK_FULL, str(error)):
            raise DiskFull(where or getattr(error, "filename", None) or "a temporary file") from error
        raise


@contextmanager
def blaming_full_disk(folder: Path) -> Iterator[None]:
    """Turn any failure into DiskFull if this folder has no room. A server's 500, for one, does not say why."""
    try:
        with explain_full_disk():
            yield
    except (DiskFull, InputError):
        raise
    except Exception:
        require_room(folder)
        raise


def require_room(folder: Path) -> None:
    """Raise DiskFull if a folder has next to no room. Only writing can tell, since a quota does not show as space."""
    with suppress(OSError), explain_full_disk(folder), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        left = _LEAST_ROOM
        while left:
            left -= file.write(os.urandom(left))  # Zeros would be compressed away.
        os.fsync(file.fileno())


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, as a question, or else lists them all."""
    by_lowercase = {name.lower(): name for name in known}
    for name in difflib.get_close_matches(word.lower(), by_lowercase):
        if _is_near(word.lower(), name):
            return f"Did you mean '{by_lowercase[name]}'?"
    return f"Choose from: {', '.join(by_lowercase.values())}."


def _is_near(word: str, name: str) -> bool:
    """Whether a word looks like a slip for a name: nearly all its letters in order, its letters swapped, or a part."""
    is_alike = difflib.SequenceMatcher(None, word, name).ratio() >= 0.75
    return is_alike or sorted(word) == sorted(name) or word in name


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    shown = ", ".join(listed[:limit])
    more = len(listed) - limit
    return f"{shown} and {more:,} more" if more > 0 else shown


def plural(number: int, noun: str) -> str:
    """A number with its noun, as in "1 file" and "2,000 files"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
