"""A source's test rows decide nothing: not the task, the classes, the inputs or any training row."""

import numpy as np
import pytest

from fedloom import Data, InputError
from tests.data.helpers import leaf_json, load, load_data, refusal, write
from tests.data.simulated import X, held_out, simulate

CLASSES = X.argmax(1)
ONE_HOT = np.eye(3)[CLASSES]


def with_test_labels(y, test_labels, **fields):
    y = y.copy()
    y[200:] = test_labels
    return held_out(y, **fields)


def trained_on(shards):
    arrays = [array for split in (shards.train, shards.validation) for array in (split.x, split.y, split.offsets)]
    return shards.spec, shards.spec.target_form, shards.labels, shards.preprocessing, [each.tolist() for each in arrays]


@pytest.mark.parametrize(
    ("y", "changed", "fields"),
    [
        (CLASSES, 0, {}),
        (CLASSES, 3, {"labels": "abcd"}),
        (CLASSES * 2, 1, {}),
        (np.array(list("bcd"))[CLASSES], "a", {"labels": "abcd"}),
        (np.sign(X[:, 0]), 1, {}),
        (X[:, 0], 1e9, {}),
        (X[:, 0] * 1e6, 0, {}),
    ],
    ids=["known", "declared", "between", "named", "signs", "small", "large"],
)
@pytest.mark.parametrize("test_set", ["shared", "matched"])
def test_other_test_labels_change_no_row_and_no_weight(y, changed, fields, test_set):
    options = {"validation_split": 0.2, "partition": {"type": "iid", "clients": 4}, "test_set": test_set}
    both = held_out(y, **fields), with_test_labels(y, changed, **fields)
    before, after = (trained_on(load_data(data, **options)) for data in both)
    assert before == after
    assert len({simulate(data, data=options, rounds=1).weights_sha256 for data in both}) == 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (with_test_labels(CLASSES, 3), "have the class 3, and no training row has.* Name all the classes"),
        (with_test_labels(np.array(list("bcd"))[CLASSES], "a"), "have the class 'a'"),
        (with_test_labels(ONE_HOT, 1), "test y .* is not one-hot"),
        (with_test_labels(np.sign(X[:, 0]), 0), "only -1 and 1 in train, but 0 in test"),
        (Data(([[1, 2]], [[2, 3]]), ([[1, 2]], [[2, 9]])), "from 0 to 3, to fit the vocabulary"),
    ],
)
def test_test_labels_that_would_change_the_model_are_refused(data, cause):
    with pytest.raises(InputError, match=cause):
        load_data(data)


def test_leafs_classes_are_those_of_its_training_files_or_are_given(tmp_path):
    write(tmp_path / "train/a.json", leaf_json({"u": ([[1], [2]], [0, 1])}))
    write(tmp_path / "test/a.json", leaf_json({"u": ([[1]], [4])}))
    source = {"type": "leaf", "path": tmp_path}
    assert "Set data.source.classes" in refusal(source)
    assert load(source | {"classes": 6}).spec.outputs == 6
    assert "below data.source.classes" in refusal(source | {"classes": 3})


def tables(folder, train, test, **options):
    paths = {"path": write(folder / "a.csv", train), "test_path": write(folder / "b.csv", test)}
    return {"type": "tabular", "output_column": "y"} | paths | options


@pytest.mark.parametrize(
    ("train", "test", "options", "cause"),
    [
        ("x,y\n1,0\n2,1\n", "x,y\n1,0.5\n", {}, "'0.5' is only in the test rows"),
        ("x,y\n1,a;b\n2,a\n", "x,y\n1,a;c\n", {"label_separator": ";"}, "'c' is only in the test rows"),
        ("x,a,b\n1,0,1\n2,1,0\n", "x,a,b\n1,1,1\n", {"output_column": ["a", "b"]}, "needs exactly one"),
        ("x,a,b\n1,1,1\n2,1,0\n", "x,a,b\n1,1,7\n", {"output_column": ["a", "b"]}, "'b' is '7'"),
    ],
)
def test_a_tables_test_labels_do_not_change_its_task(tmp_path, train, test, options, cause):
    assert cause in refusal(tables(tmp_path, train, test, **options))


def test_a_tables_test_rows_do_not_choose_its_inputs(tmp_path):
    train = "x,town,y\n" + "1,Bonn,0\n2,Kiel,1\n" * 5
    towns = "x,town,y\n" + "".join(f"1,{'abcdefghij'[at % 10] * (3 + at // 10)},0\n" for at in range(90))
    usual = trained_on(load(tables(tmp_path, train, "x,town,y\n1,Bonn,0\n")))
    assert trained_on(load(tables(tmp_path, train, towns))) == usual
