"""A user's loss, metrics and client see the targets as they were given: in their shape, one-hot, or as -1 and 1."""

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedloom
from tests.data.helpers import leaf_json, load, load_data, write
from tests.data.simulated import CLIENTS, X, held_out, last, simulate

QUANTITY = X @ np.float32([1, -2, 0.5])
IS_POSITIVE = X[:, 0] > 0
SIGNS = np.where(IS_POSITIVE, 1, -1)
CLASSES = X.argmax(1)
ONE_HOT = np.eye(3, dtype=np.float32)[CLASSES]
TRAINERS = pytest.mark.parametrize("trainer", ["auto", "plain"])


class Squeezed(nn.Module):
    def __init__(self, spec=None):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def forward(self, x):
        return self.layer(x).squeeze(-1)


def squared_error(outputs, y):
    return (outputs - y).square().mean()


def squeezing_error(outputs, y):
    return (outputs.squeeze(-1) - y).square().mean()


def absolute_error(outputs, y):
    return np.abs(outputs.numpy() - y.numpy()).mean()


def hinge(outputs, y):
    return (1 - y * outputs).relu().mean()


def sign_agreement(outputs, y):
    return (outputs.sign() == y).float().mean()


def soft_cross_entropy(outputs, y):
    return -(y * outputs.log_softmax(1)).sum(1).mean()


def cross_entropy(outputs, y):
    return functional.cross_entropy(outputs, y)


def binary_cross_entropy(outputs, y):
    return functional.binary_cross_entropy_with_logits(outputs, y)


def assert_close(ours, theirs):
    torch.testing.assert_close(list(ours.weights.values()), list(theirs.weights.values()), rtol=1e-4, atol=1e-5)


@TRAINERS
@pytest.mark.parametrize(
    ("y", "model", "loss"),
    [
        (QUANTITY, Squeezed, squared_error),
        (QUANTITY, "linear", squeezing_error),
        (QUANTITY[:, None], "linear", squared_error),
        # These two would broadcast to [n, n].
        (QUANTITY, "linear", squared_error),
        (QUANTITY[:, None], Squeezed, squared_error),
    ],
)
def test_each_output_meets_its_own_target(y, model, loss, trainer):
    result = simulate(held_out(y), model=model, loss=loss, trainer=trainer, metrics=[absolute_error])
    assert last(result, "test_rmse") < 0.01
    assert last(result, "test_absolute_error") <= last(result, "test_rmse")
    assert last(result, "test_loss") == pytest.approx(last(result, "test_rmse") ** 2, rel=1e-3)


def test_a_tables_column_meets_a_model_that_squeezes(tmp_path):
    rows = "".join(f"{a},{b},{c},{y}\n" for (a, b, c), y in zip(X, QUANTITY, strict=True))
    source = {"type": "tabular", "path": write(tmp_path / "a.csv", "a,b,c,y\n" + rows), "output_column": "y"}
    assert last(simulate(source, model=Squeezed, loss=squared_error, rounds=30), "test_rmse") < 0.05


class Checking(fedloom.Client):
    def train(self, task):
        inputs, batch = next(iter(task.batches()))
        rows = torch.cat([targets for _, targets in task.rows()])
        assert batch.shape == (len(inputs), *rows.shape[1:])
        assert torch.equal(rows, task.targets)
        task.report(axes=rows.ndim, floats=rows.is_floating_point(), total=rows.sum(), size=rows.numel())
        return task.fit(task.weights)


def axes(outputs, y):
    return y.ndim


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (QUANTITY, None),
        (np.stack([X[:, :2], X[:, 1:]], 1), None),
        (CLASSES[:, None], None),
        (CLASSES.astype(float), "classification"),
        (ONE_HOT, None),
        (SIGNS, None),
        (np.sign(X), None),
        (IS_POSITIVE.astype(float), "multi_label"),
    ],
    ids=["vector", "matrices", "column", "floats", "one-hot", "signs", "several signs", "one label"],
)
def test_a_client_and_a_metric_are_given_what_the_user_gave(y, task):
    result = simulate(held_out(y, task=task), client=Checking, metrics=[axes], rounds=1)
    assert last(result, "client_axes") == last(result, "test_axes") == y.ndim
    assert last(result, "client_floats") == (y.dtype.kind == "f")
    assert last(result, "client_size") == y[:50].size
    assert last(result, "client_total") == pytest.approx(y[:200].sum() / 4, rel=1e-4)


@pytest.mark.parametrize("kind", ["npz", "hdf5", "huggingface", "dataset"])
def test_every_source_of_arrays_keeps_the_shape(tmp_path, kind):
    source = {"type": kind, "path": tmp_path / f"a.{kind}"}
    if kind == "npz":
        np.savez(source["path"], x=X, y=QUANTITY)
    elif kind == "hdf5":
        with h5py.File(source["path"], "w") as file:
            file.update(x=X, y=QUANTITY)
    elif kind == "huggingface":
        pytest.importorskip("datasets").Dataset.from_dict({"x": X, "y": QUANTITY}).save_to_disk(source["path"])
    else:
        source = fedloom.Data(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(QUANTITY)))
    assert last(simulate(source, metrics=[axes], rounds=1), "test_axes") == 1


@TRAINERS
@pytest.mark.parametrize("y", [CLASSES[:, None], ONE_HOT, CLASSES.astype(float)], ids=["column", "one-hot", "floats"])
@pytest.mark.parametrize("loss", [None, cross_entropy])
def test_classes_train_alike_in_any_form(y, loss, trainer):
    ours = simulate(held_out(y, task="classification"), loss=loss, trainer=trainer, rounds=2)
    plain = simulate(held_out(CLASSES), trainer="plain", rounds=2)
    assert_close(ours, plain)
    assert last(ours, "test_accuracy") == last(plain, "test_accuracy")


@TRAINERS
def test_a_loss_that_is_written_for_one_hot_rows(trainer):
    ours = simulate(held_out(ONE_HOT), loss=soft_cross_entropy, trainer=trainer, rounds=2)
    assert_close(ours, simulate(held_out(CLASSES), rounds=2))


@pytest.mark.parametrize("method", [{"client": "FedLC"}, {"strategy": "FedProto", "model": "mlp"}])
def test_methods_that_count_classes_take_any_form(method):
    results = [
        simulate(held_out(y), rounds=2, data={"test_set": "matched"}, **method).history["train_loss"]
        for y in (IS_POSITIVE, SIGNS * 1.0, np.eye(2)[IS_POSITIVE * 1])
    ]
    np.testing.assert_allclose(results[1:], [results[0]] * 2, rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float64])
@pytest.mark.parametrize("loss", [None, cross_entropy])
def test_signs_are_two_classes(dtype, loss):
    assert load_data(held_out(SIGNS.astype(dtype))).labels == ("-1", "1")
    ours = simulate(held_out(SIGNS.astype(dtype)), loss=loss, rounds=2)
    assert ours.weights_sha256 == simulate(held_out(IS_POSITIVE), loss=loss, rounds=2).weights_sha256


@TRAINERS
def test_a_hinge_on_signs_is_scored_as_in_pytorch(trainer):
    result = simulate(held_out(SIGNS * 1.0), model=Squeezed, loss=hinge, trainer=trainer, metrics=[sign_agreement])
    model = Squeezed().requires_grad_(False)
    model.load_state_dict(result.weights)
    outputs = model(torch.tensor(X[200:]))
    y = torch.tensor(SIGNS[200:])
    assert last(result, "test_loss") == pytest.approx(float(hinge(outputs, y)), rel=1e-4)
    assert last(result, "test_accuracy") == pytest.approx(float(sign_agreement(outputs, y)))
    assert last(result, "test_sign_agreement") == pytest.approx(last(result, "test_accuracy"))
    assert last(result, "test_accuracy") > 0.9


def test_floats_of_0_and_1_are_two_classes():
    result = simulate(held_out(IS_POSITIVE * 1.0), model=Squeezed, loss=binary_cross_entropy, rounds=20)
    assert last(result, "test_accuracy") > 0.9
    assert "test_rmse" not in result.history


@pytest.mark.parametrize("spellings", [("-1", "1"), ("-1.0", "+1.0"), ("−1", "+1")])
def test_a_hinge_learns_from_a_table_of_signs(tmp_path, spellings):
    rows = zip(CLIENTS, X[:200], IS_POSITIVE[:200].tolist(), strict=True)
    text = "site,a,b,c,y\n" + "".join(f"{site},{a},{b},{c},{spellings[y]}\n" for site, (a, b, c), y in rows)
    source = {"type": "tabular", "path": write(tmp_path / "a.csv", text), "output_column": "y", "client_column": "site"}
    assert load(source).labels == ("-1", "1")
    result = simulate(source, model=Squeezed, loss=hinge, metrics=[sign_agreement])
    assert last(result, "test_sign_agreement") > 0.9


def test_signs_in_other_sources(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=SIGNS * 1.0)
    write(tmp_path / "a.json", leaf_json({"u": (X.tolist(), SIGNS.tolist())}))
    write(tmp_path / "a.csv", "user,item,rating,text\n" + "".join(f"u,{at},{y},hi\n" for at, y in enumerate(SIGNS)))
    for source in (
        {"type": "npz", "path": tmp_path / "a.npz"},
        {"type": "leaf", "path": tmp_path / "a.json"},
        {"type": "interactions", "path": tmp_path / "a.csv", "hold_out_last": False},
        {"type": "labelled_text", "path": tmp_path / "a.csv", "output_column": "rating"},
    ):
        shards = load(source, test_split=0, partition={"type": "iid", "clients": 1})
        assert (shards.labels, shards.spec.target_form.coding) == (("-1", "1"), "signs")
        assert shards.train.y.tolist() == IS_POSITIVE.tolist()


def test_columns_of_signs_are_several_labels(tmp_path):
    path = write(tmp_path / "faces.csv", "x,bald,young\n1,-1,1\n2,1,1\n3,-1,-1\n")
    shards = load({"type": "tabular", "path": path, "output_column": ["bald", "young"]}, test_split=0)
    assert (shards.spec.task, shards.train.y.tolist()) == ("multi_label", [[0, 1], [1, 1], [0, 0]])
