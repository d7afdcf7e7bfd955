import json

import pytest
from typer.testing import CliRunner

from fedloom import InputError
from fedloom.cli import app
from tests.data.helpers import content, label_counts, load, refusal, write

SOURCE = {"type": "leaf_synthetic", "users": 4}  # 177 rows


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedloom.cli.terminal.start_logs", lambda *_: None)

    def run(options, *flags):
        write(tmp_path / "a.json", json.dumps(options))
        return CliRunner().invoke(app, ["check", "a.json", *flags], catch_exceptions=False).stdout

    return run


@pytest.mark.parametrize("partition", ["natural", {"type": "dirichlet", "clients": 12}])
def test_an_exported_partition_gives_the_same_shards(check, tmp_path, partition):
    options = {"validation_split": 0.1, "unseen_clients": 0.2, "subset": 0.5}
    check({"data": {"source": SOURCE, "partition": partition, **options}}, "--export", "rows.json")
    exported = json.loads((tmp_path / "rows.json").read_text())
    assert sorted(row for rows in exported.values() for row in rows) == list(range(177))
    drawn, read = (load(SOURCE, partition=how, **options) for how in (partition, {"type": "file", "path": "rows.json"}))
    assert (content(read), content(read.unseen)) == (content(drawn), content(drawn.unseen))
    with pytest.raises(InputError, match="is a sweep"):
        check({"base": {}, "seeds": 2}, "--export", "rows.json")


def test_check_draws_clients_by_classes(check):
    data = {"source": SOURCE, "partition": "by_label", "test_split": 0}
    rows = [line.split()[1:] for line in check({"data": data}).splitlines() if "█" in line]
    expected = [["████" if count else "·" for count in row] for row in label_counts(load(**data))]
    assert len(rows) > 1
    assert rows == expected


def test_the_files_content_decides_the_shards_and_unlisted_rows_are_noted(tmp_path):
    whole = load(SOURCE, test_split=0)

    def listed(name, text):
        return load(SOURCE, partition={"type": "file", "path": write(tmp_path / name, text)}, test_split=0)

    shards = listed("a.json", "[[9, 0], [176]]")
    assert (shards.train.x == whole.train.x[[0, 9, 176]]).all()
    assert "no client for 174 of the 177 rows" in shards.notes[0]
    assert listed("b.json", "[[9, 0], [176]]").digest == shards.digest
    assert listed("a.json", '{"Ann": [1]}').client_names() == ["Ann"]


def own(tmp_path, returned, name="mine.py", **args):
    code = f"import numpy as np\ndef rows(labels, random, n=0):\n    return {returned}\n"
    return {"type": "python", "factory": f"{write(tmp_path / name, code)}:rows", "args": args}


def test_a_function_partitions_by_the_labels_and_the_seed(tmp_path):
    whole = load(SOURCE, test_split=0)
    label = int(whole.train.y[0])
    how = own(tmp_path, "{'one': np.flatnonzero(labels == n), 'rest': tuple(np.flatnonzero(labels != n))}", n=label)
    shards = load(SOURCE, partition=how, test_split=0)
    assert shards.client_names() == ["one", "rest"]
    assert (shards.train.x[: shards.train.sizes[0]] == whole.train.x[whole.train.y == label]).all()
    drawn = own(tmp_path, "random.permutation(177).reshape(3, -1)")
    first, second = (content(load(SOURCE, partition=drawn, test_split=0, seed=seed)) for seed in (0, 1))
    assert first != second


def test_the_functions_code_and_args_decide_the_shards_and_not_where_it_lies(tmp_path):
    def loaded(*written, **args):
        return load(SOURCE, partition=own(tmp_path, *written, **args), test_split=0)

    assert loaded("[range(n)]", n=3).digest == loaded("[range(n)]", "moved.py", n=3).digest
    assert [len(loaded(returned, n=n).train) for returned, n in [("[range(n)]", 4), ("[range(n + 1)]", 4)]] == [4, 5]


@pytest.mark.parametrize(
    ("returned", "cause"),
    [("None", "rows lists no clients"), ("labels", "no list of rows"), ("[labels == 0]", "is not a row's number")],
)
def test_a_wrong_function_is_named(tmp_path, returned, cause):
    assert cause in refusal(SOURCE, partition=own(tmp_path, returned))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[0], [177]]", "client '1': 177 is not a row's number. They count from 0 to 176"),
        ("[[-1]]", "-1 is not"),
        ("[[true]]", "True is not"),
        ('{"a": [0, 1], "b": [1]}', "row 1 is already listed, for 'a'"),
        ('{"a": [0], "a": [1]}', "'a' twice"),
        ("[[0], []]", "it is empty"),
        ("[0, 1, 1]", "no list of rows"),
        ("[[0],\n[1", "line 2"),
        ("{}", "no clients"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, text, cause):
    assert cause in refusal(SOURCE, partition={"type": "file", "path": write(tmp_path / "a.json", text)})
