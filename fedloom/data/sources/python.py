"""The reader of a python source, whose function returns arrays or torch Datasets."""

import hashlib
import json
from dataclasses import asdict, replace

import numpy as np

from fedloom.core import user_code
from fedloom.core.errors import InputError
from fedloom.data.arrays.checks import dataset_of
from fedloom.data.arrays.targets import InvalidData
from fedloom.data.arrays.torch_datasets import holds_datasets, read_datasets
from fedloom.data.dataset import Data, Dataset, Encoding
from fedloom.data.io.files import Fetched
from fedloom.data.options import PythonSource
from fedloom.data.target_form import TargetForm

_READ_ONCE = (
    "A Dataset is read once, so any random transform in it is fixed for the whole run. "
    "Put random crops and flips in train.augment."
)


def read(source: PythonSource, fetched: Fetched, seed: int) -> Dataset:
    data = user_code.make(Data, source.factory, source.args)
    try:
        if not holds_datasets(data):
            return dataset_of(data)
        data, are_pictures = read_datasets(data, seed)
        dataset = dataset_of(data)
    except InvalidData as error:
        raise InputError(f"In the Data from {source.factory}, {error}.") from None
    encoding = Encoding({"type": "image"}) if are_pictures and data.scale_pixels else dataset.encoding
    return replace(dataset, encoding=encoding, notes=[_READ_ONCE, *dataset.notes])


def content_hash(dataset: Dataset) -> str:
    described: list[object] = [dataset.task, dataset.labels, dataset.user_names, dataset.vocabulary]
    if dataset.divisor != 1:  # only then, so that other data keeps the hash that its shards are stored under
        described.append(dataset.divisor)
    if dataset.encoding != Dataset.encoding:
        described.append("pictures")
    if dataset.target_form != TargetForm() or dataset.task == "regression":  # whose shards may hold a scaling
        described.append(asdict(dataset.target_form))
    if any(rows.incomplete().any() for rows in (dataset.train, dataset.test) if rows is not None):
        described.append("incomplete")
    digest = hashlib.sha256(json.dumps(described).encode())
    for rows in dataset.train, dataset.test:
        for array in (None,) if rows is None else (rows.x, rows.y, rows.users):
            digest.update(repr(None if array is None else (array.dtype.str, array.shape)).encode())
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return digest.hexdigest()
