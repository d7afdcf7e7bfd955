"""A partition that lists each client's row numbers: a JSON file, or what a user's function returns."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.core import live, user_code
from fedloom.core.errors import InputError, explain_full_disk
from fedloom.core.numeric import Array
from fedloom.core.randomness import stream
from fedloom.core.text import decode
from fedloom.data.fetching import fetch_file
from fedloom.data.io.files import File
from fedloom.data.io.formats import refuse_other_format
from fedloom.data.partition_options import FromFile, Listed, PythonPartition

_FORM = 'Give a list of row numbers for each client, as in {"a": [0, 2], "b": [1]} or [[0, 2], [1]].'


def write_partition(rows_by_client: Mapping[str, Array], path: Path) -> None:
    lines = (f"  {json.dumps(name)}: {json.dumps(rows.tolist())}" for name, rows in rows_by_client.items())
    try:
        with explain_full_disk(path):
            path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def fetch_partition(how: FromFile) -> File:
    return fetch_file(how.path, "data.partition.path")


def listed_partition(how: Listed, labels: Array, seed: int) -> tuple[list[str], Array]:
    """The clients' names, and each example's client, or -1 if it is not listed."""
    if isinstance(how, FromFile):
        file = fetch_partition(how)
        origin = str(file)
        clients = _parse(file)
    else:
        origin = live.label(how.factory)
        clients = _call(how, labels, seed)
    if not clients or not isinstance(clients, list | dict):
        raise InputError(f"{origin} lists no clients. {_FORM}")
    clients = clients if isinstance(clients, dict) else dict(enumerate(clients))
    names = list(map(str, clients))
    owners = np.full(len(labels), -1)
    examples = len(labels)
    for client, (name, rows) in enumerate(zip(names, clients.values(), strict=True)):
        where = f"{origin}, client {name!r}"
        if not isinstance(rows, list) or not rows:
            raise InputError(f"{where}: there is no list of rows, or it is empty. {_FORM}")
        for row in rows:
            if type(row) is not int or not 0 <= row < examples:
                raise InputError(f"{where}: {row!r:.40} is not a row's number. They count from 0 to {examples - 1:,}.")
            if owners[row] >= 0:
                raise InputError(f"{where}: row {row} is already listed, for {names[owners[row]]!r}. List it once.")
            owners[row] = client
    return names, owners


def _call(how: PythonPartition, labels: Array, seed: int) -> Any:
    return _as_lists(user_code.call(how.factory, np.array(labels), stream(seed, "partition"), **how.args))


def _as_lists(value: Any) -> Any:
    """Arrays, tensors, tuples and ranges as the lists that a file would hold."""
    if isinstance(value, Mapping):
        return {name: _as_lists(each) for name, each in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_as_lists, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _parse(file: File) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = {}
        for name, value in pairs:
            if name in mapping:
                raise InputError(f"{file} lists the client {name!r} twice. List it once.")
            mapping[name] = value
        return mapping

    refuse_other_format(file.head(), file.origin)
    try:
        return json.loads(decode(file.read(), file.origin), object_pairs_hook=without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{file} is not JSON ({error}). {_FORM}") from None
