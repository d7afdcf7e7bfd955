"""A run's personal models among its artifacts in MLflow.

Each is kept as the tensors in which it differs from the run's weights, and equal models are kept once. They lie in
parts, `personal-<number>.safetensors`, so that neither writing them nor loading one holds them all.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from fedloom.core.errors import InputError
from fedloom.runtime.mlflow.runs import FinishedRun

INDEX = "personal.json"
TAG = "mlflow.fedloom.personal"  # the UI hides tags that start so
"""The number of clients whose personal models are among the artifacts. Runs of formats 1 and 2 lack it."""

_PART_BYTES = 2**25

StateDict = dict[str, Tensor]


def write_personal_models(
    models: Iterable[tuple[int, StateDict]], weights_file: Path, rounds: int, attach: Callable[[Path], None]
) -> int:
    """Attach the clients' models part by part, and return their number. `attach` takes a folder of files."""
    weights = safetensors.safe_open(weights_file, "pt")
    shared = {name: _sha256(weights.get_tensor(name)) for name in weights.keys()}  # noqa: SIM118
    places: dict[tuple[tuple[str, bytes], ...], tuple[int, int]] = {}
    clients: dict[int, tuple[int, int]] = {}
    parts = _Parts(attach)
    for client, state_dict in models:
        hashes = {name: _sha256(each) for name, each in state_dict.items()}
        own = tuple((name, digest) for name, digest in hashes.items() if digest != shared.get(name))
        if own not in places:
            places[own] = parts.add({name: state_dict[name] for name, _ in own})
        clients[client] = places[own]
    parts.flush()
    index = {"rounds": rounds, "clients": [clients[client] for client in range(len(clients))]}
    _attach_one(INDEX, lambda file: file.write_text(json.dumps(index)), attach)
    return len(clients)


class AttachedPersonalModels:
    """The personal models of a finished run. It keeps the part that it read last, for the next client."""

    def __init__(self, run: FinishedRun) -> None:
        self._run = run
        self._places: list[list[int]] = []
        self._part: tuple[int, StateDict] | None = None

    def differences(self, client: int) -> StateDict:
        """The tensors in which a client's model differs from the run's weights."""
        clients = int(self._run.tags[TAG])
        if not 0 <= client < clients:
            raise InputError(f"There is no client {client}: they are 0 to {clients - 1}.")
        if not self._places:
            self._places = self._read_index()
        number, model = self._places[client]
        if not self._part or self._part[0] != number:
            with self._run.files(_part_name(number)) as (file,):
                tensors = safetensors.torch.load(file.read_bytes())
            self._read_index()  # An extension of the run would have replaced the part.
            self._part = number, tensors
        prefix = f"{model}/"
        return {key.removeprefix(prefix): each.clone() for key, each in self._part[1].items() if key.startswith(prefix)}

    def _read_index(self) -> list[list[int]]:
        with self._run.files(INDEX) as (file,):
            index = json.loads(file.read_text())
        if index["rounds"] != self._run.rounds:
            raise InputError(f"Run {self._run.run_id} has gone on since round {self._run.rounds}. Load it again.")
        return index["clients"]  # type: ignore[no-any-return]


class _Parts:
    """Gathers models, and attaches them whenever they fill a part."""

    def __init__(self, attach: Callable[[Path], None]) -> None:
        self._attach = attach
        self._number = 0
        self._models: list[StateDict] = []
        self._bytes = 0

    def add(self, model: StateDict) -> tuple[int, int]:
        """Add a model, and return the number of its part and its own in there."""
        if self._bytes >= _PART_BYTES:
            self.flush()
        # Copies, since safetensors refuses tensors that share memory, as tied ones do.
        self._models.append({name: each.clone(memory_format=torch.contiguous_format) for name, each in model.items()})
        self._bytes += sum(each.nbytes for each in model.values())
        return self._number, len(self._models) - 1

    def flush(self) -> None:
        tensors = {f"{at}/{name}": each for at, model in enumerate(self._models) for name, each in model.items()}
        _attach_one(_part_name(self._number), lambda file: safetensors.torch.save_file(tensors, file), self._attach)
        self._number += 1
        self._models = []
        self._bytes = 0


def _attach_one(name: str, write: Callable[[Path], object], attach: Callable[[Path], None]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, name))
        attach(Path(folder))


def _part_name(number: int) -> str:
    return f"personal-{number:05}.safetensors"


def _sha256(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data).digest()
