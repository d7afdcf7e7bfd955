"""The allowlist: the user's Python modules that a run may load when its options came through Prefect's server."""

import os
from collections.abc import Iterable
from pathlib import Path

from fedloom.core import live, user_code
from fedloom.core.errors import InputError

ALLOWLIST = "FEDLOOM_ALLOW"
"""The variable that lists them: modules, .py files or single `module:function`s, with commas between."""


def check_allowed(references: Iterable[str]) -> None:
    """Refuse references that are not on the list. This imports nothing, so call it before anything that would."""
    allowed = {_parts(entry.strip()) for entry in os.environ.get(ALLOWLIST, "").split(",") if entry.strip()}
    for reference in references:
        if live.is_live(reference):
            raise InputError(
                f"{live.label(reference)} was given as a Python object, which a deployment cannot load. "
                "Put it in a file, and name it as module:function."
            )
        module, function = _parts(reference)
        if not allowed & {(module, function), (module, None)}:
            raise InputError(
                f"{reference} is not among the code that deployments may load. Start `fedloom up` with "
                f"`--allow {module}`, or add it to {ALLOWLIST} where the Prefect worker runs."
            )


def _parts(entry: str) -> tuple[str, str | None]:
    """An entry's module, with a file's path resolved, and its function. That is None if it names a whole module."""
    module, colon, function = entry.rpartition(":")
    if not colon or not function.isidentifier():
        module = entry
        function = ""
    module = user_code.locate(f"{module}:any", Path.cwd()).rpartition(":")[0]
    if module.endswith(".py"):
        module = str(Path(module).resolve())
    return module, function or None
