"""Reporting an error in the user's own code: where it arose, without the frames of fedloom and its libraries."""

import contextlib
import functools
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from fedloom.core.errors import RunError

_WHERE = "It arose in "
_MOST_FRAMES = 10
_MOST_MESSAGE_LINES = 10


@contextlib.contextmanager
def error_context(where: str) -> Iterator[None]:
    """Add `where` to an exception that has no such note yet. Turn `sys.exit` into RunError, so the worker survives."""
    try:
        yield
    except SystemExit as error:
        raise RunError(_report(error, [f"sys.exit({error.code!r}) was called.", f"{_WHERE}{where}."])) from None
    except Exception as error:
        if not any(note.startswith(_WHERE) for note in getattr(error, "__notes__", ())):
            error.add_note(f"{_WHERE}{where}.")
        raise


def explain_user_error(error: BaseException) -> str | None:
    """A short report of an error that passed through the user's files. Any other is fedloom's, and gets none."""
    if not user_frames(error):
        return None
    message = f"{type(error).__name__}: {error}".splitlines()[:_MOST_MESSAGE_LINES]
    return _report(error, [*message, *getattr(error, "__notes__", ())])


def _report(error: BaseException, lines: list[str]) -> str:
    frames = traceback.format_list(user_frames(error)[-_MOST_FRAMES:])
    return "".join(["Your code failed.\n", *frames, "\n".join(lines)])


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames of an error's traceback that are in the user's own files."""
    return [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]


@functools.lru_cache(4096)
def is_users_file(name: str) -> bool:
    """Whether this is a Python file of the user's own: not in fedloom, Python or an installed package."""
    others = [Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))]
    return (
        name.endswith(".py")
        and not {"site-packages", "dist-packages"} & {*Path(name).parts}
        and not any(map(Path(name).is_relative_to, others))
    )
