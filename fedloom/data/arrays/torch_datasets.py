"""Reading the torch Datasets of a `Data` into arrays, one example at a time."""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedloom.core.errors import plural
from fedloom.core.numeric import Array
from fedloom.core.randomness import GLOBAL_GENERATORS, stream
from fedloom.data.arrays.checks import array_of
from fedloom.data.arrays.targets import InvalidData
from fedloom.data.dataset import ArrayBuilder, Data
from fedloom.data.io import limits
from fedloom.data.ragged import ragged

_MEMORY_CHECK_BYTES = 64 * limits.MIB


def holds_datasets(data: Data) -> bool:
    return any(_is_dataset(given) or _by_client(given) for given in (data.train, data.test))


def read_datasets(data: Data, seed: int) -> tuple[Data, bool]:
    """The same data in arrays, and whether its inputs were PIL images."""
    fields: dict[str, Any] = {}
    kinds = set()
    with _seeded(seed):
        for split, clients in ("train", "clients"), ("test", "test_clients"):
            given = getattr(data, split)
            examples = _Examples()
            datasets = _by_client(given)
            if datasets:
                if getattr(data, clients) is not None:
                    raise InvalidData(f"{split} has a Dataset for each client, so leave out {clients}")
                sizes = [examples.add(dataset, f"{split}[{name!r}]") for name, dataset in datasets.items()]
                if split == "train" and 0 in sizes:
                    raise InvalidData(f"train[{list(datasets)[sizes.index(0)]!r}] is empty. Leave that client out")
                fields[clients] = np.repeat(ragged(list(datasets)), sizes)
            elif _is_dataset(given):
                examples.add(given, split)
            else:
                continue
            if not examples.x.rows:
                raise InvalidData(f"{split} is empty")
            fields[split] = examples.x.array(), examples.targets()
            kinds.add(examples.are_pictures)
    if len(kinds) > 1:
        raise InvalidData("only one of train and test gives PIL images. Give both the same transform")
    are_pictures = kinds.pop()
    if are_pictures and data.scale_pixels is None:
        data = replace(data, scale_pixels=True)
    return replace(data, **fields), are_pictures


def _is_dataset(given: object) -> bool:
    # Nobody can hold a Dataset without having imported torch, and arrays should not wait for it.
    loaded = sys.modules.get("torch.utils.data")
    if loaded and isinstance(given, loaded.DataLoader):
        raise InvalidData("there is a DataLoader. Give its .dataset, since train.batch_size makes the batches")
    return loaded is not None and isinstance(given, loaded.Dataset)


def _by_client(given: object) -> dict[Any, Any]:
    """The Datasets in a list or a dict of them, by client. It is empty for anything else."""
    if not isinstance(given, Mapping | list | tuple):
        return {}
    members = dict(given if isinstance(given, Mapping) else enumerate(given))
    return members if all(map(_is_dataset, members.values())) else {}


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, so that random transforms give the same rows in every run."""
    import torch

    number = int(stream(seed, "transforms").integers(2**32))
    with GLOBAL_GENERATORS, torch.random.fork_rng([]), contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        for seed_one in random.seed, np.random.seed, torch.default_generator.manual_seed:
            seed_one(number)
        yield


class _Examples:
    """The examples of one or more Datasets, of which nothing is kept but the arrays."""

    def __init__(self) -> None:
        self.x = ArrayBuilder()
        self.are_pictures = False
        self._y = ArrayBuilder()
        self._strings: dict[str, int] = {}
        self._first: dict[str, tuple[str, tuple[int, ...]]] = {}

    def add(self, dataset: Any, name: str) -> int:
        """Read a Dataset, and return how many examples it has."""
        from torch.utils.data import IterableDataset

        before = self.x.rows
        length = len(dataset) if hasattr(dataset, "__len__") else 0
        if isinstance(dataset, IterableDataset):
            items = iter(dataset)
        elif hasattr(dataset, "__len__"):
            items = map(dataset.__getitem__, range(length))
        else:
            raise InvalidData(f"{name} has no __len__, so its end is unknown. Give it one")
        for index, item in enumerate(items):
            size = self._add(item, f"{name}[{index}]")
            if index % max(_MEMORY_CHECK_BYTES // size, 1) == 0:
                limits.check_memory(f"The Dataset {name}", size * (before + max(length, index)), "Give a Subset of it")
        return self.x.rows - before

    def targets(self) -> Array:
        return np.array(list(self._strings))[self._y.array()] if self._strings else self._y.array()

    def _add(self, item: Any, where: str) -> int:
        from PIL import Image

        from fedloom.data.images import UnreadableImage, pixels_of, shape_of

        if not isinstance(item, tuple | list) or len(item) != 2:
            found = plural(len(item), "value") if isinstance(item, tuple | list) else type(item).__name__
            raise InvalidData(f"{where} must be a pair (x, y), not {found}")
        x, y = item
        if isinstance(x, Image.Image):
            try:
                x = pixels_of(x, shape_of(x))
                self.are_pictures = True
            except UnreadableImage as cause:
                raise InvalidData(f"the image in {where} has {cause}") from None
        x = array_of(x, f"x in {where}", is_row=True)
        y = array_of(y, f"y in {where}", is_row=True)
        if x.dtype.kind == "U":
            raise InvalidData(f"x in {where} holds strings. Turn them into numbers")
        for part, value in ("x", x), ("y", y):
            type_name = "text" if value.dtype.kind == "U" else value.dtype.type.__name__
            form = (type_name, value.shape[1:])
            first = self._first.setdefault(part, form)
            if first != form:
                raise InvalidData(
                    f"{part} in {where} is {form[0]} of shape {form[1]}, but the first is {first[0]} of shape "
                    f"{first[1]}. Make them alike"
                )
        if y.dtype.kind == "U":
            y = np.reshape([self._strings.setdefault(text, len(self._strings)) for text in y.flat], y.shape)
        with np.errstate(over="ignore"):  # What is not finite is checked against the model.
            x = x.astype(np.float32) if x.dtype == np.float64 else x
        self.x.append(x)
        self._y.append(y)
        return x.nbytes
