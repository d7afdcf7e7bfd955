"""A process's surroundings: its environment variables, its working folder and its import path.

Workers outlive a run, and those of `fedloom up` serve many programs. So each call brings its driver's surroundings,
and the user's code finds on a worker what it would find in `simulate`.
"""

import contextlib
import importlib
import os
import pickle
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

_WORKERS_OWN = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_VISIBLE_DEVICES",
    "DASK_",
    "MALLOC_",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
)
"""The starts of the names of the variables that make a worker what it is."""


class _Surroundings(NamedTuple):
    variables: dict[str, str]
    folder: Path | None
    """The working folder, or None if it has been removed."""
    path: list[str]
    installation: str
    token: str
    """A random value that tells two runs apart, since a folder may have been made anew under the same name."""


_adopted: bytes | None = None
_original: bytes | None = None


def capture() -> bytes:
    """This process's surroundings as a pickle, secrets and all."""
    try:
        folder = Path.cwd()
    except FileNotFoundError:
        folder = None
    return pickle.dumps(_Surroundings(_variables(), folder, list(sys.path), sys.prefix, uuid.uuid4().hex))


def adopt(captured: bytes | None) -> None:
    """On a worker: take on a driver's surroundings. For None, go back to those that the worker began with."""
    global _adopted, _original
    if captured == _adopted:
        return
    _original = _original or capture()
    wanted: _Surroundings = pickle.loads(captured or _original)
    for name in _variables().keys() - wanted.variables.keys():
        del os.environ[name]
    os.environ.update(wanted.variables)
    if wanted.folder:
        with contextlib.suppress(OSError):  # It has been removed since.
            os.chdir(wanted.folder)
    # The libraries of another installation would not fit those that are loaded.
    sys.path = wanted.path if wanted.installation == sys.prefix else pickle.loads(_original).path
    importlib.invalidate_caches()
    _adopted = captured


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_WORKERS_OWN)}
