"""An index is never an input, and no text of a row is left out unless the user says so."""

import json

import pytest

from tests.data.helpers import load, refusal, write

ROWS = range(60)
FIRST = [f"the first sentence is number {row}" for row in ROWS]
SECOND = [f"and this other one is {row}" for row in ROWS]
LABELS = [row % 2 for row in ROWS]


def saved(folder, **columns):
    pytest.importorskip("datasets").Dataset.from_dict(columns).save_to_disk(folder / "saved")
    return {"type": "huggingface", "path": folder / "saved"}


def table(folder, columns, type="tabular", **options):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    path = write(folder / "a.jsonl", "\n".join(map(json.dumps, rows)))
    return {"type": type, "path": path} | options


def inputs_of(source):
    return [column["name"] for column in load(source).preprocessing["columns"]]


@pytest.mark.parametrize("name", ["idx", "index", "ID", "row_id", "level_0", "PassengerId", "patient_id", "Sr. No."])
def test_an_index_is_no_input_unless_it_is_listed(tmp_path, name):
    source = table(tmp_path, {name: ROWS, "age": ROWS, "y": LABELS}, output_column="y")
    assert inputs_of(source) == ["age"]
    assert inputs_of(source | {"input_columns": [name]}) == [name]


def test_measurements_and_codes_with_such_names_stay(tmp_path):
    columns = {"heat_index": ROWS, "store_id": LABELS, "no": [row + 0.5 for row in ROWS], "%": ROWS, "grid": ROWS}
    assert inputs_of(table(tmp_path, columns | {"y": LABELS}, output_column="y")) == list(columns)


@pytest.mark.parametrize("names", [("sentence1", "sentence2"), ("question", "sentence"), ("title", "content")])
def test_pairs_of_sentences_on_the_hub_are_refused(tmp_path, names):
    source = saved(tmp_path, **dict(zip(names, (FIRST, SECOND), strict=True)), label=LABELS, idx=list(ROWS))
    message = refusal(source)
    assert all(part in message for part in (*names, "Pairs of sentences", "input_columns"))
    assert load(source | {"input_columns": [names[1]]}).preprocessing["type"] == "text"


def test_one_text_beside_an_index_is_the_input(tmp_path):
    assert load(saved(tmp_path, review=FIRST, label=LABELS, idx=list(ROWS))).preprocessing["type"] == "text"


def test_names_of_classes_and_of_rows_are_no_second_text(tmp_path):
    names = ["card is lost", "card has arrived"] * 30
    source = saved(tmp_path, text=FIRST, label=LABELS, label_text=names, url=[f"a.org/{row}" for row in ROWS])
    assert load(source).preprocessing["type"] == "text"


def test_pairs_of_sentences_in_a_table_are_refused(tmp_path):
    columns = {"#1 ID": ROWS, "#1 String": FIRST, "#2 String": SECOND, "Quality": LABELS}
    assert "Pairs of sentences" in refusal(table(tmp_path, columns, output_column="Quality"))
    source = table(tmp_path, {"question": FIRST, "text": SECOND, "label": LABELS}, "labelled_text")
    assert "Pairs of sentences" in refusal(source)
    assert len(load(source | {"text_column": "text"}, test_split=0).train) == 60


def test_the_text_that_an_instruction_refers_to_is_not_left_out(tmp_path):
    columns = {"instruction": FIRST, "context": ["", "Paris"] * 30, "response": SECOND, "category": ["open_qa"] * 60}
    source = table(tmp_path, columns, "instructions")
    assert '"{instruction}\\n\\n{context}", or "{instruction}" alone' in refusal(source)
    assert load(source | {"prompt": "{instruction}"}, test_split=0).train.x[0] in FIRST
    assert load(table(tmp_path, columns | {"context": [""] * 60}, "instructions")).train.x[0] in FIRST
