import numpy as np
import pytest

from fedloom import Data, InputError
from fedloom.data.shards import open_shards
from tests.data.helpers import content, label_counts, load_data

SKEWED = {"type": "dirichlet", "clients": 10, "alpha": 0.3}


def numbered(train=600, test=200, **more):
    """Rows whose x is their number, counted on through the test rows."""
    x, y = np.arange(train + test, dtype=float), np.random.default_rng(0).integers(5, size=train + test)
    return Data((x[:train], y[:train]), (x[train:], y[train:]) if test else None, **more)


def by_client(split):
    return [rows[:, 0].astype(int).tolist() for rows in np.split(split.x, split.offsets[1:])[:-1]]


def test_matched_deals_each_class_in_the_shares_of_its_training_rows():
    shared, matched = (load_data(numbered(), partition=SKEWED, test_set=how) for how in ("shared", "matched"))
    assert by_client(matched.train) == by_client(shared.train)
    assert sorted(row for rows in by_client(matched.test) for row in rows) == list(range(600, 800))
    trained = label_counts(matched)
    tested = [np.bincount(y, minlength=5) for y in np.split(matched.test.y, matched.test.offsets[1:-1])]
    assert np.abs(tested - trained / trained.sum(0) * np.bincount(matched.test.y)).max() < 1


def test_matched_leaves_a_class_that_nobody_trains_on_and_deals_a_regression_by_size():
    data = Data((np.arange(4.0), [0, 0, 1, 1]), (np.arange(3.0), [2, 1, 0]), labels="abc")
    shards = load_data(data, partition="by_label", test_set="matched")
    assert (shards.test.y.tolist(), shards.test.sizes.tolist()) == ([0, 1, 2], [1, 1])
    data = Data((np.arange(4.0), np.arange(4) + 0.5), (np.arange(8.0), np.arange(8) + 0.5), clients=[0, 0, 0, 1])
    assert load_data(data, test_set="matched").test.sizes.tolist() == [6, 2]


def test_resplit_is_the_same_as_a_source_without_a_test_set():
    resplit = load_data(numbered(), partition=SKEWED, test_set="resplit", test_split=0.25)
    assert content(resplit) == content(load_data(numbered(800, 0), partition=SKEWED, test_split=0.25))
    assert not resplit.notes


def test_resplit_keeps_each_row_with_its_user():
    data = numbered(4, 3, clients=list("aabb"), test_clients=list("bca"))
    shards = load_data(data, test_set="resplit")
    rows = zip(by_client(shards.train), by_client(shards.test), strict=True)
    assert [sorted(train + test) for train, test in rows] == [[0, 1, 6], [2, 3, 4]]
    assert shards.test.x[-1] == 5
    with pytest.raises(InputError, match="Use matched"):
        load_data(numbered(4, 3, clients=list("aabb")), test_set="resplit")


def test_unseen_clients_are_taken_out_whole():
    data = numbered(600, 0, clients=[f"user {row % 10}" for row in range(600)])
    everyone, shards = (load_data(data, validation_split=0.1, unseen_clients=share) for share in (0, 0.25))

    def by_name(group):
        splits = (by_client(split) for split in (group.train, group.validation, group.test))
        return {name: rows for name, *rows in zip(group.client_names(), *splits, strict=True)}

    assert (everyone.unseen, shards.clients, shards.unseen.clients) == (None, 7, 3)
    assert by_name(shards) | by_name(shards.unseen) == by_name(everyone)
    assert open_shards(shards.unseen.url) is shards.unseen
    assert load_data(data, seed=1, unseen_clients=0.25).client_names() != shards.client_names()


def test_test_rows_of_no_client_stay_with_those_who_train():
    shards = load_data(numbered(4, 3, clients=list("aabb"), test_clients=list("bca")), unseen_clients=0.5)
    assert (len(shards.test), shards.test.x[-1], len(shards.unseen.test)) == (2, 5, 1)


@pytest.mark.parametrize(
    ("test", "options", "fix"),
    [
        (200, {}, "data.test_set to matched"),
        (0, {"test_split": 0}, "data.test_split above 0"),
        (0, {"partition": {"clients": 600}}, "fewer clients"),
        (0, {"partition": {"clients": 1}}, "none to train"),
    ],
)
def test_unseen_clients_need_test_rows(test, options, fix):
    with pytest.raises(InputError, match=fix):
        load_data(numbered(test=test), unseen_clients=0.2, **options)


def test_a_subset_keeps_every_client_and_a_share_of_its_rows():
    whole, part = (load_data(numbered(), partition=SKEWED, subset=share) for share in (1, 0.1))
    assert part.train.sizes.tolist() == (-(-whole.train.sizes // 10)).tolist()
    assert all({*few} <= {*rows} for few, rows in zip(by_client(part.train), by_client(whole.train), strict=True))
    assert len(part.test) == 20
    assert part.test.x.max() > 620
