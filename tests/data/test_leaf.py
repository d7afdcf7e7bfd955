import gzip
import json
import tracemalloc

import numpy as np
import pytest

from fedloom import InputError
from fedloom.data.io.files import File
from fedloom.data.leaf_json import open_json
from fedloom.data.shards import Spec
from tests.data.helpers import content, leaf_json, load, refusal, write


def users(numbers):
    """User k has two rows, which start with k."""
    return {f"u{k}": ([[k, 0.5], [k, 1.5]], [k % 3, 1]) for k in numbers}


def leaf(folder, files, **options):
    for name, data in files.items():
        write(folder / name, data)
    return {"type": "leaf", "path": folder, **options}


def test_users_of_many_files_all_load_in_the_order_of_the_names(tmp_path):
    files = {
        "train/part10.json.gz": gzip.compress(leaf_json(users([100])).encode()),
        "train/part9.json": leaf_json(users(range(100))),
        "test/any.json": leaf_json(users([100, 7, 555])),
        "all_data/all_data.json": "not read",
    }
    shards = load(leaf(tmp_path, files))
    assert shards.client_names() == [f"u{k}" for k in range(101)]
    assert shards.train.x[::2, 0].tolist() == list(range(101))
    assert shards.test.x[::2, 0].tolist() == [7, 100, 555]
    assert np.flatnonzero(shards.test.sizes).tolist() == [7, 100]
    assert "all_data.json" in shards.notes[0]
    assert "u555" in shards.notes[1]


def test_a_user_in_two_files_is_refused_by_name(tmp_path):
    message = refusal(leaf(tmp_path, {"a.json": leaf_json(users([1, 2])), "b.json": leaf_json(users([2]))}))
    assert all(part in message for part in ("'u2'", "a.json", "b.json"))


def test_clients_are_a_seeded_sample_and_every_test_row_is_kept(tmp_path):
    files = {"data_train_9.json": leaf_json(users(range(30))), "data_test_9.json": leaf_json(users(range(30)))}
    shards = load(leaf(tmp_path, files, clients=4))
    assert [f"u{k:g}" for k in shards.train.x[::2, 0]] == shards.client_names()
    assert (shards.clients, len(shards.test), shards.test.offsets[-1]) == (4, 60, 8)
    assert load(leaf(tmp_path, files, clients=4), seed=1).client_names() != shards.client_names()
    assert "only 30 users" in refusal(leaf(tmp_path, files, clients=31))


def test_key_order_spacing_and_encoding_do_not_matter(tmp_path):
    text = leaf_json(users([2, 1]), hierarchies=[["a"], {"b": 1}])
    clean = load(leaf(tmp_path / "clean", {"a.json": text}), partition={"clients": 2})
    resaved = json.dumps(json.loads(text), sort_keys=True, indent="\t").replace("\n", "\r\n")
    for encoding in "utf-8-sig", "utf-16":
        assert content(
            load(leaf(tmp_path / encoding, {"a.json": resaved.encode(encoding)}), partition={"clients": 2})
        ) == content(clean)


def test_the_kind_is_told_from_the_content(tmp_path):
    def read(name, *rows):
        data = {f"u{k}": ([x], [y]) for k, (x, y) in enumerate(rows)}
        return load(leaf(tmp_path / name, {"a.json": leaf_json(data)}), test_split=0)

    text = read("text", ("aé}", "a"))
    assert (text.spec, text.train.x.tolist()) == (Spec((3,), 81, "classification", 81), [[53, 80, 79]])
    pixels = read("pixels", ([254 / 255] * 784, 61))
    assert (pixels.spec, pixels.divisor) == (Spec((1, 28, 28), 62, "classification"), 255)
    assert pixels.train.x.max() == 254
    greys = read("greys", ([254 / 255] * 784, 1), ([0.5] * 784, 5.0))
    assert (greys.spec, greys.divisor) == (Spec((1, 28, 28), 6, "classification"), 1)
    assert greys.train.x[:, 0, 0, 0].tolist() == [np.float32(254 / 255), 0.5]
    assert read("numbers", ([1, 2], 0.5)).spec == Spec((2,), 1, "regression")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (leaf_json(users([1]))[:-9], "is truncated"),
        (leaf_json(users([1])) * 2, "goes on after its first JSON value"),
        ('{"users": []}', "no user_data"),
        ("[1]", "not in LEAF's format"),
        (leaf_json(users([1])).replace('["u1"]', '["u1", "lost"]'), "lacks: lost"),
        (leaf_json({"u": ([[1], [2]], [0])}), "2 x and 1 y"),
        (leaf_json({"u": ([[1], [2]], [0, None])}), "y[1] is missing"),
        (leaf_json({"u": ([[1], [2, 3]], [0, 1])}), "of one shape"),
        (leaf_json({"u": ([[1], [float("nan")]], [0, 1])}), "finite"),
        (leaf_json({"u": ([[1], [None]], [0, 1])}), "finite"),
        (leaf_json({"u": ([["id", "a tweet"]], [0])}), "python source"),
        (leaf_json({"u": ([[1], [2]], [0, -1])}), "label -1"),
        ('{"hierarchies": ' + "[" * 10**5, "nests deeper"),
        ('{"user_data": {"u": {"x": ' + "[" * 10**5, "nests deeper"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    assert cause in refusal(leaf(tmp_path, {"a.json": text}))


def test_one_odd_test_label_does_not_turn_classes_into_quantities(tmp_path):
    files = {"train.json": leaf_json(users([1])), "test.json": leaf_json({"u1": ([[1, 2]], [0.5])})}
    assert "a test label is 0.5" in refusal(leaf(tmp_path, files))


def test_the_stream_agrees_with_json_and_notices_a_cut_anywhere(tmp_path):
    values = [123456.789e-3, 'a \\" é ]' * 20, [1, [2.5, None]], True, -7] * 5
    text = json.dumps({"skipped": [values, {"k": values}], "kept": values})

    def walk(text):
        with open_json(File("a.json", write(tmp_path / "a.json", text), "a.json")) as stream:
            return [list(stream.array_items()) if key == "kept" else stream.skip() for key in stream.object_keys()]

    assert walk(text) == [None, values]
    for end in range(0, len(text), 7):
        with pytest.raises(InputError):
            walk(text[:end])


@pytest.mark.system
def test_memory_follows_the_arrays_even_for_one_large_user(tmp_path):
    rows = np.random.default_rng(0).normal(size=(10_000, 50))
    source = leaf(tmp_path, {"a.json": leaf_json({"u": (rows.tolist(), [0, 1] * 5000)})})
    load(leaf(tmp_path.with_name("warm"), {"a.json": leaf_json(users([1]))}))
    tracemalloc.start()
    load(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.7 * (tmp_path / "a.json").stat().st_size


@pytest.mark.system
def test_leafs_own_files_hold_the_rows_that_we_generate(real_data):
    files = load({"type": "leaf", "path": real_data / "leaf_synthetic"})
    generated = load({"type": "leaf_synthetic", "users": 100}, test_split=0.1)

    def rows(shards):
        return sorted((*x.tolist(), y) for s in (shards.train, shards.test) for x, y in zip(s.x, s.y, strict=True))

    assert (len(files.train), len(files.test)) == (len(generated.train), len(generated.test)) == (9292, 1084)
    assert rows(files) == rows(generated)
