"""Large ids stay apart, and many classes and clients cost memory in proportion to the rows."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

from fedloom import Data, InputError
from fedloom.data.distribution import class_drawing
from tests.data.helpers import load, load_data, shown, write

A = 2**63 + 2
B = 2**63 + 3
ROWS = [1, 2, 3], [0, 1, 0]


@pytest.mark.parametrize("ids", [[7, A, B], [-1, A, B], [7, 2**70, 2**70 + 1]])
@pytest.mark.parametrize("container", [list, pd.Series])
def test_large_ids_are_clients_of_their_own(ids, container):
    shards = load_data(Data(ROWS, ([4], [0]), clients=container(ids), test_clients=[ids[2]]))
    assert (shards.client_names(), shards.test.sizes.tolist()) == (list(map(str, ids)), [0, 0, 1])


def test_signed_test_ids_find_their_unsigned_clients():
    ids = np.array([2**62, 2**62 + 1, 2**62 + 2], np.uint64)
    shards = load_data(Data(ROWS, ([4], [0]), clients=ids, test_clients=ids[1:2].astype(np.int64)))
    assert shards.test.sizes.tolist() == [0, 1, 0]


def test_large_ids_of_datasets_and_in_files(tmp_path):
    rows = torch.utils.data.TensorDataset(torch.ones(2, 1), torch.arange(2))
    np.savez(tmp_path / "a.npz", x=[1], y=[0], user=np.array([7], np.int64))
    np.savez(tmp_path / "b.npz", x=[2, 3], y=[1, 0], user=np.array([A, B], np.uint64))
    table = write(tmp_path / "table/a.csv", f"user,x,y\n7,1,0\n{A},2,1\n{B},3,0\n")
    for shards in (
        load_data(Data({7: rows, A: rows, B: rows})),
        load({"type": "npz", "path": tmp_path, "client_key": "user"}),
        load({"type": "tabular", "path": table, "output_column": "y", "client_column": "user"}),
    ):
        assert shards.client_names() == ["7", str(A), str(B)]


def test_ids_that_floats_have_already_merged_are_refused():
    with pytest.raises(InputError, match="too large to tell clients apart"):
        load_data(Data(ROWS, clients=np.array([7, A, B], float)))


@pytest.mark.parametrize("options", [{}, {"partition": {"type": "label_shards", "clients": 10_000}}])
def test_ten_thousand_classes_and_clients_are_sharded_and_shown_in_little_memory(options):
    rows = np.arange(40_000)
    y = (rows % 10_000).astype(str)
    data = Data((rows, y), (rows[:10_000], y[:10_000]), clients=rows // 4)
    tracemalloc.start()
    try:
        shards = load_data(data, test_set="matched", **options)
        shown(shards)
        class_drawing(shards)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (shards.clients, shards.spec.outputs) == (10_000, 10_000)
    assert peak < 30e6
