"""Small files, and the shards that they give."""

import gzip
import json
import struct

import numpy as np
import pytest
from rich.console import Console

import fedloom
from fedloom.data.distribution import distribution_table
from fedloom.data.options import DataOptions
from fedloom.data.preparation import prepare
from fedloom.options.loading import validate
from fedloom.storage.store import Store


def load(source, seed=0, store=None, **data):
    return prepare(validate(DataOptions, {"source": source, **data}), seed, Store.at(store))


def load_data(data, **options):
    """The shards of a fedloom.Data, through a python source."""
    return load({"type": "python", "factory": lambda: data}, **options)


def refusal(source, **data):
    with pytest.raises(fedloom.InputError) as error:
        load(source, **data)
    return str(error.value)


def content(shards):
    """All that training sees, to compare two readings."""
    splits = shards.train, shards.validation, shards.test
    return shards.spec, [array.tolist() for split in splits for array in (split.x, split.y, split.offsets)]


def label_counts(shards):
    """The number of training rows by client and class."""
    by_client = np.split(shards.train.y, shards.train.offsets[1:-1])
    return np.array([np.bincount(y, minlength=shards.spec.outputs) for y in by_client])


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def mnist_files(train=200):
    """The four files by name. An image's first pixel is its label."""
    files = {}
    for part, rows in ("train", train), ("t10k", 20):
        labels = (np.arange(rows) % 10).astype(np.uint8)
        images = np.random.default_rng(rows).integers(256, size=(rows, 6, 6), dtype=np.uint8)
        images[:, 0, 0] = labels
        files[f"{part}-images-idx3-ubyte.gz"] = gzip.compress(idx(images), mtime=0)
        files[f"{part}-labels-idx1-ubyte.gz"] = gzip.compress(idx(labels), mtime=0)
    return files


def leaf_json(users, **more):
    """`users` maps each name to (x, y)."""
    data = {name: {"x": x, "y": y} for name, (x, y) in users.items()}
    return json.dumps({"users": list(users), "num_samples": [999] * len(users), "user_data": data} | more)


def shown(shards):
    console = Console(width=100)
    with console.capture() as capture:
        console.print(distribution_table(shards))
    return capture.get()
