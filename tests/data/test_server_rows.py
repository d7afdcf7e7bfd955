"""The server's own rows."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fedloom
from fedloom import InputError
from fedloom.data.preparation import prepare
from fedloom.options.loading import load_experiment
from fedloom.report.captions import notes
from fedloom.report.comparison import Report, SettingResult
from fedloom.storage.store import Store
from tests import tiny
from tests.report import fake_results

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
    shards = shards_of(server={"examples": 25}, partition=partition, validation_split=0.2)
    drawn = numbers(shards.server)
    others = np.concatenate([numbers(split) for split in (shards.train, shards.validation, shards.test)])
    assert len(drawn) == 25
    assert sorted([*drawn, *others]) == list(range(60))
    assert shards.server.y.tolist() == list(drawn % 3)
    assert shards.train.sizes.min() > 0
    assert shards.clients == (3 if partition else 5)


def test_hidden_labels_are_not_stored():
    shards = shards_of(server={"examples": 5, "labelled": False})
    assert (shards.server.y.tolist(), shards.server_is_labelled) == ([-(2**31)] * 5, False)
    assert numbers(shards.server).tolist() == numbers(shards_of(server={"examples": 5}).server).tolist()


def test_a_data_may_bring_them_with_labels_without_or_as_a_dataset():
    def server_of(given, y=NAMES, **data):
        return shards_of(fedloom.Data((X, y), clients=USERS, server=given), **data)

    labelled = server_of((X[:2] + 0.5, np.array(["eel", "cat"])))
    assert (labelled.server.x.tolist(), labelled.server.y.tolist()) == ([[0.5, 1.5], [2.5, 3.5]], [2, 0])
    assert len(labelled.train) + len(labelled.test) == 60
    assert not server_of(X[:7] + 0.5).server_is_labelled
    assert len(server_of(X[:7] + 0.5, server={"examples": 3}).server) == 3
    pairs = torch.utils.data.TensorDataset(torch.tensor(X[:3] + 0.5), torch.tensor([2, 2, 1]))
    assert server_of(pairs, np.arange(60) % 3).server.y.tolist() == [2, 2, 1]
    assert server_of(X[:7] + 0.5).digest != server_of(X[:7] + 1).digest


def test_a_source_of_their_own_is_matched_by_the_labels_names(tmp_path):
    def with_file(x):
        np.savez(tmp_path / "server.npz", x=x, y=np.array(["eel", "dog", "eel"]))
        return shards_of(server={"source": {"type": "npz", "path": tmp_path / "server.npz"}})

    shards = with_file(X[:3] + 0.5)
    assert shards.server.y.tolist() == [2, 1, 2]
    assert len(shards.train) + len(shards.test) == 60
    assert with_file(X[:3] + 1).digest != shards.digest


@pytest.mark.parametrize(
    ("source", "server", "message"),
    [
        (None, {"examples": 56}, "can spare only 43 of their 48"),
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


@pytest.mark.parametrize(
    "data",
    [
        {"unseen_clients": 0.3},
        {"partition": {"type": "dirichlet", "clients": 4}, "unseen_clients": 0.2, "normalize": True},
        {"subset": 0.5},
        {"source": fedloom.Data((X[:45], NAMES[:45]), (X[45:], NAMES[45:])), "test_set": "matched"},
    ],
)
def test_they_are_drawn_from_the_rows_that_would_train_and_all_else_stays(data):
    without = shards_of(validation_split=0.2, **data)
    shards = shards_of(validation_split=0.2, server={"examples": 10}, **data)
    assert sorted([*numbers(shards.train), *numbers(shards.server)]) == sorted(numbers(without.train))
    assert shards.preprocessing == without.preprocessing

    def held_out(shards):
        splits = [shards.validation, shards.test]
        if shards.unseen:
            splits += [shards.unseen.train, shards.unseen.validation, shards.unseen.test]
        return [(numbers(split).tolist(), split.offsets.tolist()) for split in splits]

    assert held_out(shards) == held_out(without)


def test_each_client_keeps_a_row_of_its_own():
    assert USERS[numbers(shards_of(server={"examples": 43}).train)].tolist() == [0, 1, 2, 3, 4]


def test_a_subset_has_its_share_of_them():
    assert len(shards_of(server={"examples": 20}, subset=0.25).server) == 5
    assert len(shards_of(fedloom.Data((X, NAMES), server=X[:20] + 0.5), subset=0.25).server) == 5


@pytest.mark.parametrize("place", ["test", "validation", "unseen"])
def test_even_one_copy_of_a_held_out_row_is_refused(place, tmp_path):
    data = {"validation_split": 0.2, "unseen_clients": 0.3}
    shards = shards_of(**data)
    split = shards.unseen.train if place == "unseen" else getattr(shards, place)
    x = np.concatenate([X[:4] + 0.5, split.x[:1]])
    np.savez(tmp_path / "server.npz", x=x.astype("f8"), y=NAMES[:5])
    message = f"1 of its 5 rows are among the [a-z ]*{place}.* its row 4"
    with pytest.raises(InputError, match=message):
        shards_of(server={"source": {"type": "npz", "path": tmp_path / "server.npz"}}, **data)
    with pytest.raises(InputError, match=message):
        shards_of(fedloom.Data((X, NAMES), clients=USERS, server=x), **data)


@pytest.mark.parametrize("columns", [8, 11, 14])
def test_inputs_with_few_values_may_repeat_but_not_be_copied(columns):
    x = np.random.default_rng(0).integers(0, 2, (900, columns)).astype("f4")
    y = np.arange(900) % 2
    data = fedloom.Data((x[:500], y[:500]), (x[500:700], y[500:700]))
    assert set(map(bytes, x[700:])) & set(map(bytes, x[500:700]))
    assert len(shards_of(replace(data, server=x[700:])).server) == 200
    with pytest.raises(InputError, match="among the test rows"):
        shards_of(replace(data, server=data.test))
    if columns > 8:
        with pytest.raises(InputError, match="among the test rows"):
            shards_of(replace(data, server=x[520:730]))


@pytest.mark.parametrize(("labelled", "rows"), [(True, 95), (False, 75)])
def test_centralized_trains_on_every_labelled_row(labelled, rows):
    options = {"strategy": {"type": "Centralized"}, "data.server": {"examples": 20, "labelled": labelled}}
    assert tiny.start(tiny.experiment(options)).shards.train.sizes.tolist() == [rows]


@pytest.mark.parametrize(
    "privacy",
    [
        {"type": "central", "noise_multiplier": 1},
        {"type": "example", "noise_multiplier": 1},
        {"type": "local", "clipping_radius": 1, "noise_scale": 1},
    ],
)
def test_under_an_epsilon_they_are_public_and_never_the_users(privacy, caplog):
    options = {"privacy": privacy, "data.server.examples": 10}
    with pytest.raises(InputError, match="the users' own rows"):
        tiny.start(tiny.experiment(options))
    assert "public" not in caplog.text
    tiny.start(tiny.experiment(options | {"data.partition": {"type": "iid", "clients": 3}}))
    assert "a public set that no client holds" in caplog.text


def test_the_caption_says_that_epsilon_does_not_cover_them():
    def caption(options, **columns):
        run = replace(fake_results.run(0, [0.1, 0.2], **columns), options=options)
        return " ".join(notes(Report("study", [SettingResult("FedDF", [run])])))

    assert "public set" in caption({"data.server.examples": "10"}, epsilon=[1, 2])
    assert "public set" not in caption({"data.server.examples": "10"})
    assert "public set" not in caption({"data.server": "null"}, epsilon=[1, 2])


def with_hidden_labels(y, on_round_end):
    strategy = type("Mine", (fedloom.Strategy,), {"on_round_end": on_round_end})
    return fedloom.simulate(
        {
            "data": {"source": fedloom.Data((X, y)), "server": {"examples": 5, "labelled": False}},
            "strategy": {"type": "python", "factory": strategy},
            "stop": {"rounds": 1},
        }
    )


def test_torch_refuses_a_hidden_class():
    def fit(self, server):
        server.fit(server.weights, loss=lambda model, x, y: torch.nn.functional.cross_entropy(model(x), y))

    with pytest.raises(Exception, match="out of bounds"):
        with_hidden_labels(NAMES, fit)


@pytest.mark.parametrize("y", [np.eye(3, dtype="f4")[np.arange(60) % 3], np.arange(60) % 2 * 2 - 1])
def test_a_hidden_class_is_no_label_in_another_form_either(y):
    def score(self, server):
        x, targets = next(server.rows())
        assert targets.isnan().all()
        server.loss(server.model(server.weights)(x), targets)

    with pytest.raises(InputError, match="needs the labels"):
        with_hidden_labels(y, score)
