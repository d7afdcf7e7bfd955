"""The server's own rows."""

import numpy as np
import pytest
import torch

import fedloom
from fedloom import InputError
from fedloom.data.preparation import prepare
from fedloom.options.loading import load_experiment
from fedloom.storage.store import Store

X = np.arange(120, dtype="f4").reshape(60, 2)
NAMES = np.array(["cat", "dog", "eel"])[np.arange(60) % 3]
USERS = np.append(np.arange(59) % 4, 4)  # The last has a single row.


def shards_of(source=None, **data):
    options = load_experiment({"data": {"source": source or fedloom.Data((X, NAMES), clients=USERS), **data}})
    return prepare(options.data, options.seed, Store.at())


def numbers(split):
    return (split.x[:, 0] / 2).astype(int)


@pytest.mark.parametrize("partition", [None, {"type": "iid", "clients": 3}])
def test_drawn_rows_go_to_no_client_and_keep_their_labels(partition):
    shards = shards_of(server={"examples": 40}, partition=partition, validation_split=0.2)
    drawn = numbers(shards.server)
    others = np.concatenate([numbers(split) for split in (shards.train, shards.validation, shards.test)])
    assert len(drawn) == 40
    assert sorted([*drawn, *others]) == list(range(60))
    assert shards.server.y.tolist() == list(drawn % 3)
    assert shards.train.sizes.min() > 0
    assert shards.clients == (3 if partition else 5)


def test_hidden_labels_are_not_stored():
    shards = shards_of(server={"examples": 5, "labelled": False})
    assert (shards.server.y.tolist(), shards.server_is_labelled) == ([-100] * 5, False)
    assert numbers(shards.server).tolist() == numbers(shards_of(server={"examples": 5}).server).tolist()


def test_a_data_may_bring_them_with_labels_without_or_as_a_dataset():
    def server_of(given, y=NAMES, **data):
        return shards_of(fedloom.Data((X, y), clients=USERS, server=given), **data)

    labelled = server_of((X[:2] + 0.5, np.array(["eel", "cat"])))
    assert (labelled.server.x.tolist(), labelled.server.y.tolist()) == ([[0.5, 1.5], [2.5, 3.5]], [2, 0])
    assert len(labelled.train) + len(labelled.test) == 60
    assert not server_of(X[:7]).server_is_labelled
    assert len(server_of(X[:7], server={"examples": 3}).server) == 3
    pairs = torch.utils.data.TensorDataset(torch.tensor(X[:3]), torch.tensor([2, 2, 1]))
    assert server_of(pairs, np.arange(60) % 3).server.y.tolist() == [2, 2, 1]
    assert server_of(X[:7]).digest != server_of(X[:7] + 1).digest


def test_a_source_of_their_own_is_matched_by_the_labels_names(tmp_path):
    def with_file(x):
        np.savez(tmp_path / "server.npz", x=x, y=np.array(["eel", "dog", "eel"]))
        return shards_of(server={"source": {"type": "npz", "path": tmp_path / "server.npz"}})

    shards = with_file(X[:3] + 0.5)
    assert shards.server.y.tolist() == [2, 1, 2]
    assert len(shards.train) + len(shards.test) == 60
    assert with_file(X[:3]).digest != shards.digest


@pytest.mark.parametrize(
    ("source", "server", "message"),
    [
        (None, {"examples": 56}, "would leave the clients nothing"),
        (None, {"labelled": False}, "give examples to draw"),
        (None, {"source": fedloom.Data((X[:, :1], NAMES))}, r"shape \(1,\), and the clients' \(2,\)"),
        (None, {"source": fedloom.Data((X[:2], np.array(["cat", "fox"])))}, "labelled to false"),
        (None, {"source": fedloom.Data((X, NAMES), clients=USERS)}, "is the clients' own"),
        (fedloom.Data((X, NAMES), server=X[:, :1]), None, r"\(2,\) in train but \(1,\) in server"),
        (fedloom.Data((X, NAMES), server=X[:3]), {"examples": 4}, "has only 3 rows"),
    ],
)
def test_what_cannot_work_is_named(source, server, message):
    with pytest.raises(InputError, match=message):
        shards_of(source, server=server)
