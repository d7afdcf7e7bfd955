"""Splits, the cache, and the python source that the tests reach them through."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from fedloom import Data, InputError
from fedloom.data import preparation
from fedloom.data.shards import Spec, open_shards
from tests.data.helpers import content, label_counts, load, load_data, mnist_files, shown, write


def numbered_rows(sizes):
    """Each row's x is its number."""
    rows = np.arange(sum(sizes))
    return Data((rows, rows % 2), clients=np.repeat(np.arange(len(sizes)), sizes))


def test_splits_are_per_client_disjoint_and_never_take_the_last_row():
    shards = load_data(numbered_rows([100, 10, 2, 1]), test_split=0.29, validation_split=0.5)
    splits = shards.train, shards.validation, shards.test
    assert [split.sizes.tolist() for split in splits] == [[35, 3, 1, 1], [36, 4, 0, 0], [29, 3, 1, 0]]
    assert sorted(np.concatenate([split.x[:, 0] for split in splits])) == list(range(113))
    assert all(100 <= row < 110 for s in splits for row in s.x[s.offsets[1] : s.offsets[2], 0])
    assert shards.test.x[:29, 0].tolist() != list(range(71, 100))


def test_interleaved_users_keep_their_own_rows_in_every_split():
    rows = np.arange(70)
    shards = load_data(Data((rows, rows % 2), clients=rows % 7), validation_split=0.25)
    for split in shards.train, shards.validation, shards.test:
        assert (split.x[:, 0] % 7).tolist() == np.repeat(np.arange(7), split.sizes).tolist()


def test_the_default_partition_leaves_room_for_the_split_and_a_distorted_one_is_noted():
    data = Data((np.arange(200), np.arange(200) % 2))
    shards = load_data(data)
    assert (shards.clients, len(shards.test), shards.notes) == (20, 40, ())
    assert "50%, not 20%" in load_data(data, partition={"clients": 100}).notes[0]


def test_data_seed_overrides_the_runs():
    data = numbered_rows([50])
    assert content(load_data(data, seed=1)) != content(load_data(data, seed=2))
    options = {"source": {"type": "leaf_synthetic", "users": 3}, "seed": 5}
    store, data = preparation.Store.at(), preparation.DataOptions(**options)
    assert preparation.prepare(data, 1, store).digest == preparation.prepare(data, 2, store).digest


def test_named_clients_count_in_order_of_appearance_and_keep_their_rows_in_order():
    data = Data(([1, 2, 3, 4], [0, 1, 0, 1]), ([5, 6, 7], [0, 0, 1]), list("zaza"), ["stranger", "a", "z"])
    shards = load_data(data)
    assert shards.client_names() == ["z", "a"]
    assert shards.train.x[:, 0].tolist() == [1, 3, 2, 4]
    assert (shards.test.x[:, 0].tolist(), shards.test.offsets.tolist()) == ([7, 6, 5], [0, 1, 2])
    assert label_counts(shards).tolist() == [[2, 0], [0, 2]]
    assert load_data(data, partition={"type": "iid", "clients": 2}).test.offsets.tolist() == [0, 0, 0]


def test_clients_numbered_from_zero_keep_their_numbers():
    shards = load_data(Data(([1, 2, 3], [0, 1, 0]), clients=[2, 0, 1]), test_split=0)
    assert shards.train.x[:, 0].tolist() == [2, 3, 1]


@pytest.mark.parametrize(
    ("data", "spec"),
    [
        (Data((torch.ones(4, 2, 3, requires_grad=True), torch.arange(4))), Spec((2, 3), 4, "classification")),
        (
            Data((pd.DataFrame({"a": [1, 2], "b": [True, False]}), pd.Series(["no", "yes"]))),
            Spec((2,), 2, "classification"),
        ),
        (Data(([[1], [2]], [0.0, 2.0])), Spec((1,), 1, "regression")),
        (Data(([[1], [2]], [[0.5, 1, 2]] * 2)), Spec((1,), 3, "regression")),
        (Data(([[1, 2], [2, 3]], [[2, 3], [3, 6]])), Spec((2,), 7, "next_token", 7)),
        (Data(([[1, 2], [2, 3]], [0, 1]), vocabulary=9), Spec((2,), 2, "classification", 9)),
    ],
)
def test_the_arrays_tell_the_task(data, spec):
    assert load_data(data).spec == spec


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("text", "must return a fedloom.Data"),
        (Data(([1, 2, 3], [0, 1])), "3 rows of x but 2 of y"),
        (Data(([[1], [2, 3]], [0, 1])), "rows of one shape"),
        (Data(([1, 2], [0, None])), "missing values"),
        (Data(([1, 2], [-1, 0])), "y holds -1"),
        (Data(([1, 2], [0, 1]), ([[1, 2]], [0])), r"shape \(1,\) in train but \(2,\) in test"),
        (Data(([1, 2], [0, 1]), clients=[0]), "one client for each"),
        (Data(([1, 9], [0, 1]), vocabulary=5), "from 0 to 4"),
    ],
)
def test_invalid_data_is_refused(data, cause):
    with pytest.raises(InputError, match=cause):
        load_data(data)


def test_a_partition_that_does_not_fit_the_data_is_refused():
    with pytest.raises(InputError, match="natural needs users"):
        load_data(Data(([1, 2], [0, 1])), partition="natural")
    with pytest.raises(InputError, match="dirichlet needs classes"):
        load_data(Data(([1, 2], [0.5, 1])), partition="dirichlet")


def test_notes_name_what_a_user_would_not_expect():
    data = Data(([1, 2], ["cat", "dog"]), ([1], ["emu"]), clients=[0, 0], labels=["cat", "dog", "emu"])
    (unseen,) = load_data(data).notes
    assert "'emu'" in unseen


def test_a_python_source_is_sharded_again_when_its_arrays_change():
    first, same, other = (load_data(Data(([1, x], [0, 1]))).digest for x in (2, 2, 3))
    assert first == same != other


@pytest.fixture
def digits(tmp_path):
    for name, data in mnist_files().items():
        write(tmp_path / "mnist" / name, data)
    return {"type": "mnist", "path": tmp_path / "mnist"}


@pytest.fixture
def writes(monkeypatch):
    calls, original = [], preparation.write_shards
    monkeypatch.setattr(preparation, "write_shards", lambda *given: [calls.append(given), original(*given)])
    return calls


def test_shards_are_made_once_for_any_number_of_threads_and_copies(digits, writes, tmp_path):
    store = str(tmp_path / "store")
    with ThreadPoolExecutor(4) as pool:
        digests = {*pool.map(lambda _: load(digits, store=store).digest, range(4))}
    copy = shutil.copytree(digits["path"], tmp_path / "copy")
    write(copy / ".DS_Store", b"\0")
    assert digests == {load(digits | {"path": copy}, store=store).digest}
    assert len(writes) == 1


def test_each_thing_that_makes_the_shards_is_in_their_hash(digits):
    changes = [{}, {"seed": 1}, {"validation_split": 0.1}, {"partition": "label_shards"}]
    digests = [load(digits, **change).digest for change in changes]
    for name, data in mnist_files(train=210).items():
        write(digits["path"] / name, data)
    assert len({*digests, load(digits).digest}) == 5


def test_damaged_shards_are_made_again(digits, writes, tmp_path):
    store = str(tmp_path / "store")
    shards = load(digits, store=store)
    before = content(shards)
    open_shards.cache_clear()
    write(Path(shards.url, "train_x.npy"), b"cut")
    with pytest.raises(InputError, match="missing or damaged"):
        open_shards(shards.url)
    assert content(load(digits, store=store)) == before
    assert len(writes) == 2


def test_a_worker_opens_shards_without_heavy_imports(digits):
    script = f"""
import sys
from fedloom.data.shards import open_shards
print(len(open_shards({load(digits).url!r}).train), {{"torch", "pandas", "pyarrow", "PIL"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "200 set()\n"


def test_the_distribution_table_stays_short():
    rows = np.arange(10_000)
    text = shown(load_data(Data((rows, rows % 62), clients=[f"[b]{row % 1000}" for row in rows])))
    assert len(text.splitlines()) < 22
    assert all(part in text for part in ("[b]0", "988 more", "8,000", "1,000 clients"))
    assert "2.5" in shown(load_data(Data(([1, 2], [2.0, 3.0]), clients=[0, 0]), test_split=0))
    assert "tokens" in shown(load_data(Data(([[1, 2]], [[2, 3]]))))
