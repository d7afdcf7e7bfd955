"""Shards are made again when what a user's partition or source depends on has changed, and only then."""

import shutil

from fedloom.data.preparation import prepare
from fedloom.storage.store import Store
from tests import tiny

pytest_plugins = ["tests.lab"]

SPLIT = """
import json
from pathlib import Path
import numpy as np
from LAB import layers

def by_file(labels, random):
    return np.array_split(np.arange(len(labels)), json.loads(Path(HERE, "cfg.json").read_text()))

def by_module(labels, random):
    return np.array_split(np.arange(len(labels)), layers.WIDTH)

def by_folder(labels, random):
    return [json.loads(file.read_text()) for file in sorted(Path(HERE).glob("*.rows"))]
"""


def shards(overrides):
    return prepare(tiny.experiment(overrides).data, 0, Store.at())


def test_a_partition_that_reads_a_file(lab, fedloom_home):
    lab.write({"split.py": SPLIT, "cfg.json": "3"})
    partition = {"data.partition": lab.option("split:by_file")}
    first = shards(partition)
    lab.write({"cfg.json": "4"})
    assert [first.clients, shards(partition).clients] == [3, 4]
    lab.write({"cfg.json": "3"})
    assert shards(partition).digest == first.digest
    shutil.rmtree(fedloom_home / "cache/partitions")
    assert shards(partition).digest == first.digest


def test_a_partition_that_imports_from_its_package(lab):
    lab.write({"split.py": SPLIT})
    partition = {"data.partition": lab.option("split:by_module")}
    assert shards(partition).clients == 5
    lab.edit("layers.py", "5", "4")
    assert shards(partition).clients == 4


def test_a_partition_that_reads_every_file_of_a_folder(lab):
    lab.write({"split.py": SPLIT, "a.rows": "[0, 1, 2]", "b.rows": "[3, 4, 5]"})
    partition = {"data.partition": lab.option("split:by_folder")}
    first = shards(partition)
    lab.write({"notes.txt": ""})
    assert shards(partition).digest == first.digest
    lab.write({"c.rows": "[6, 7, 8]"})
    assert [first.clients, shards(partition).clients] == [2, 3]


def test_a_source_that_reads_a_file_as_it_is_imported(lab):
    source = """
import json, pathlib
from tests import tiny
SIZES = json.loads(pathlib.Path(HERE, "cfg.json").read_text())
def rows(): return tiny.blobs(SIZES)
"""
    lab.write({"source.py": source, "cfg.json": "[9, 9]"})
    assert shards({"data.source": lab.option("source:rows")}).clients == 2
    lab.write({"cfg.json": "[9, 9, 9]"})
    assert shards({"data.source": lab.option("source:rows")}).clients == 3
