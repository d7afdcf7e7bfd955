import gzip
import io

import numpy as np
import pandas as pd
import pytest

from fedloom.data.preprocessing import preprocessor
from fedloom.data.tabular import tables
from tests.data.helpers import content, load, refusal, write

CLEAN = """site,age,weight,town,ill
a,30,60.5,Köln,no
b,40,,Zürich,yes
a,50,1080.25,Köln,yes
b,,70.75,,no
a,20,55.5,Genève,no
b,60,90.5,Genève,yes
"""
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def table(folder, data=CLEAN, name="table.csv", **options):
    return {"type": "tabular", "path": write(folder / name, data), "output_column": "ill"} | options


def read(folder, data=CLEAN, **options):
    return load(table(folder, data, client_column="site", **options), test_split=0)


def resaved(save):
    buffer = io.BytesIO()
    save(pd.read_csv(io.StringIO(CLEAN)), buffer)
    return buffer.getvalue()


def test_numbers_are_scaled_and_gaps_and_categories_get_columns_of_their_own(tmp_path):
    shards = read(tmp_path)
    assert (shards.client_names(), shards.labels) == (["a", "b"], ("no", "yes"))
    assert shards.train.y.tolist() == [0, 1, 0, 1, 0, 1]
    age, age_is_missing, _, weight_is_missing, *towns = shards.train.x.T
    assert age * np.sqrt(200) + 40 == pytest.approx([30, 50, 20, 40, 40, 60])
    assert (age_is_missing.tolist(), weight_is_missing.tolist()) == ([0, 0, 0, 0, 1, 0], [0, 0, 0, 1, 0, 0])
    assert shards.preprocessing["columns"][2]["categories"] == ["", "Genève", "Köln", "Zürich"]
    assert np.argmax(towns, 0).tolist() == [2, 2, 1, 3, 0, 1]


VARIANTS = {
    "semicolons and decimal commas": GERMAN,
    "thousands": GERMAN.replace("1080", "1.080"),
    "quoted thousands": CLEAN.replace("1080.25", '"1,080.25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "a space after the comma": CLEAN.replace(",", ", "),
    "all quoted": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "a title": 'Who is ill, "by site\nill,,,,\n\n' + CLEAN,
    "Excel's hint": "sep=;\n" + GERMAN,
    "headers in capitals": f"{HEADER.upper()}\n{BODY}",
    "a wrapped header": CLEAN.replace("weight", '"weight\nin kg"'),
    "accents as a Mac writes them": CLEAN.replace("Köln", "Ko\u0308ln", 1),
    "a space after a quote": CLEAN.replace("Köln,", '"Köln" ,'),
    "a repeated header": CLEAN.replace("a,20", f"{HEADER}\na,20"),
    "a comma at each line's end": CLEAN.replace("\n", ",\n"),
    "question marks": CLEAN.replace(",,", ",?,"),
    "NA": CLEAN.replace(",,", ",NA,"),
    "gzip": gzip.compress(CLEAN.encode()),
    "pandas's index": resaved(lambda frame, file: frame.to_csv(file)),
    "Parquet": resaved(lambda frame, file: frame.astype({"town": "category"}).to_parquet(file)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, variant):
    assert content(read(tmp_path, VARIANTS[variant])) == content(read(tmp_path))


@pytest.mark.parametrize("data", [BODY, CLEAN, "Patients\n\n" + BODY, GERMAN.split("\n", 1)[1]])
def test_column_names_stand_in_for_a_header(tmp_path, data):
    assert content(read(tmp_path, data, column_names=HEADER.split(","))) == content(read(tmp_path))


def test_the_size_of_a_block_does_not_matter(tmp_path, monkeypatch):
    whole = content(read(tmp_path))
    monkeypatch.setattr(tables, "_BLOCK_CELLS", 10)
    assert content(read(tmp_path, name="again.csv")) == whole


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (CLEAN.replace("Zürich,yes", "Zürich,"), {}, "line 3: 'ill' is missing"),
        (CLEAN.replace("Zürich,yes", "Zürich,NA"), {}, "line 3: 'ill' is missing"),
        (CLEAN.replace("Zürich,yes", "Zürich,Yes"), {}, "'yes', and elsewhere 'Yes'"),
        (CLEAN.replace("b,40", ",40"), {}, "line 3: 'site' is missing"),
        (CLEAN.replace("50", "5o"), {}, "line 4: 'age' is '5o', in a column of numbers"),
        (CLEAN.replace("55.5", "#DIV/0!"), {}, "line 6: 'weight' is '#DIV/0!'"),
        (CLEAN.replace("55.5", "inf"), {}, "line 6: 'weight' is 'inf'"),
        (CLEAN.replace("55.5", "1e99"), {}, "line 6: 'weight' is '1e99', which is too large"),
        (CLEAN.replace("5,", "5 kg,"), {}, "line 2: 'weight' is '60.5 kg'"),
        (CLEAN.replace("55.5", "55,5"), {}, "line 6 has 6 cells"),
        (GERMAN.replace("55,5", "55.5"), {}, "line 6: 'weight' is '55.5'"),
        (CLEAN[:-14], {}, "line 7 has 3 cells"),
        (CLEAN.replace("Zürich", '"Zürich'), {}, "line 3: a quote"),
        (CLEAN.replace("weight", "age"), {}, "2 columns named 'age'"),
        (CLEAN + "Total,200,1357.5,,3\n", {}, "line 8 looks like a total"),
        (CLEAN.replace("55.5,Genève", "55.5,genève"), {}, "both 'Genève' and 'genève'"),
        (CLEAN + "Total,200,1357.5,,3\nMean,40,271.5,,0\n", {}, "line 8 looks like a total"),
        (BODY, {"output_column": "yes"}, "If that is no header"),
        (BODY, {"output_column": "no"}, "If that is no header"),
        (BODY, {"output_column": "30"}, "If that is no header"),
        (BODY, {"output_column": "90.5"}, "If that is no header"),
        ("place,label\n" + "a,no\nb,yes\n" * 3, {"column_names": ["site", "ill"]}, "line 1 looks like a header"),
        (HEADER, {}, "no rows"),
        ("", {}, "is empty"),
        (b"PK\x03\x04", {}, "Save it as CSV"),
        (VARIANTS["Parquet"][:-20], {}, "truncated"),
        (BODY, {}, "data.source.column_names"),
        ("#REF!,a,no\n1,a,yes\n2,a,no\n", {"column_names": ["x", "site", "ill"]}, "line 1: 'x' is '#REF!'"),
        (BODY, {"column_names": ["site", "x", "ill"]}, "has 3 names"),
        (CLEAN, {"input_columns": ["wieght"]}, "Did you mean 'weight'?"),
        (CLEAN, {"input_columns": ["age", "ILL"]}, "'ill' is named twice"),
        (CLEAN, {"task": "regression"}, "'ill' is 'no', not a number"),
        (CLEAN, {"classes": {"a": ["no"], "b": ["maybe"]}}, "line 3: 'ill' is 'yes', which is in no class"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_for_sure_is_refused_with_its_cause(tmp_path, data, options, cause):
    assert cause in refusal(table(tmp_path, data, client_column="site", **options))


@pytest.mark.parametrize(("mark", "mean"), [(",", 1.5), (".", 1500)])
def test_a_mark_that_may_be_for_thousands_needs_the_option(tmp_path, mark, mean):
    data = "site;x;ill\na;1,250;0\na;1,750;1\n"
    assert "data.source.decimal" in refusal(table(tmp_path, data))
    assert "data.source.decimal" in refusal(table(tmp_path, data.replace(",", ".")))
    assert read(tmp_path, data, decimal=mark).preprocessing["columns"][0]["mean"] == mean


def test_the_output_tells_the_task(tmp_path):
    def with_outputs(outputs, **options):
        return read(tmp_path, "site,x,ill\n" + "".join(f"a,1,{y}\n" for y in outputs), **options)

    assert with_outputs(["1.000e+01", "2.0", "2", "-1"]).labels == ("-1", "2", "10")
    assert with_outputs(["1.5", "2"]).train.y.tolist() == [[1.5], [2]]
    assert with_outputs(range(21)).spec.task == "regression"
    assert with_outputs(range(21), task="classification").spec.outputs == 21
    assert with_outputs([0, 1], task="regression").spec.task == "regression"
    assert with_outputs([0, 3, 1], classes={"ill": [1, 2, 3], "well": [0]}).train.y.tolist() == [1, 0, 0]


def test_only_training_rows_are_fitted(tmp_path):
    data = "x,kind,ill\n" + "".join(f"{row**2},k{row},{row % 2}\n" for row in range(20))
    shards = load(table(tmp_path, data), partition={"clients": 2}, validation_split=0.25)
    assert (shards.train.x[:, 0].mean(), shards.train.x[:, 0].std()) == pytest.approx((0, 1), abs=1e-6)
    assert shards.spec.input_shape == (1 + 12,)
    assert not shards.test.x[:, 1:].any()
    assert not shards.validation.x[:, 1:].any()
    assert "categories that no training row has" in shards.notes[-1]


def test_each_file_is_a_client_and_columns_are_matched_by_name(tmp_path):
    write(tmp_path / "train/site10.csv", "x,ill\n1,no\n")
    write(tmp_path / "train/site2.tsv", "Ill\tX\nyes\t3,5\nno\t1,5\n")
    write(tmp_path / "train/notes.docx", "")
    write(tmp_path / "held/site10.csv", "x,ill\n2,yes\n")
    source = {"type": "tabular", "path": tmp_path / "train", "output_column": "ill"}
    shards = load(source | {"test_path": tmp_path / "held"})
    assert (shards.client_names(), shards.train.y.tolist()) == (["site2", "site10"], [1, 0, 0])
    assert (shards.test.offsets.tolist(), shards.test.x.tolist()) == ([0, 0, 1], [[0]])
    assert "notes.docx" in shards.notes[0]
    write(tmp_path / "train/site3.csv", "x,z,ill\n1,1,no\n")
    assert "site2.tsv has no column 'z'" in refusal(source)


def test_a_label_only_in_the_test_file_is_refused(tmp_path):
    test_path = write(tmp_path / "test.csv", CLEAN.replace("Zürich,yes", "Zürich,maybe"))
    assert "test.csv, line 3: the label 'maybe' is only in the test" in refusal(table(tmp_path, test_path=test_path))


def test_a_folder_of_train_and_test_is_not_two_clients(tmp_path):
    write(tmp_path / "test.csv", CLEAN)
    assert "test_path" in refusal(table(tmp_path, name="train.csv") | {"path": tmp_path})


def test_the_saved_preprocessing_repeats_the_training_rows(tmp_path):
    shards = read(tmp_path)
    encode = preprocessor(shards.preprocessing, shards.spec, shards.divisor)
    frame = pd.read_csv(io.StringIO(CLEAN)).sort_values("site", kind="stable")
    assert encode(frame.iloc[:, ::-1].rename(columns=str.upper)).tolist() == shards.train.x.tolist()
    with pytest.raises(ValueError, match="no column 'age'"):
        encode(frame.drop(columns="age"))
    with pytest.raises(ValueError, match="'weight' is '1,234'"):
        encode(frame.assign(weight="1,234"))


def test_a_test_file_inside_the_training_folder_is_not_trained_on(tmp_path):
    held = write(tmp_path / "held.csv", CLEAN)
    source = table(tmp_path, test_path=held)
    assert len(load(source | {"path": tmp_path}).train) == 6
    assert "holds all the training data" in refusal(source | {"path": held})


@pytest.mark.parametrize("names", [("TrainData", "TestData"), ("patients", "patients_test")])
def test_a_file_named_as_test_data_is_no_client(tmp_path, names):
    for name in names:
        write(tmp_path / f"{name}.csv", CLEAN)
    assert f"{names[1]}.csv suggests held-out" in refusal({"type": "tabular", "path": tmp_path, "output_column": "ill"})


def test_test_rows_find_their_client_or_are_noted(tmp_path):
    for name in "a_train", "b_train", "held/b_test", "held/c_test":
        write(tmp_path / "files" / f"{name}.csv", "x,ill\n1,no\n2,yes\n")
    shards = load(
        {"type": "tabular", "path": tmp_path / "files", "test_path": tmp_path / "files/held", "output_column": "ill"}
    )
    assert shards.test.sizes.tolist() == [0, 2]
    assert "2 test rows of no training client" in shards.notes[-1]
    held = write(tmp_path / "held.csv", "site,x,ill\n2.0,1,no\n")
    shards = read(tmp_path, "site,x,ill\n1,1,no\n2,1,yes\n1.0,2,no\n", test_path=held)
    assert (shards.train.sizes.tolist(), shards.test.sizes.tolist()) == ([2, 1], [0, 1])


def test_a_file_that_shows_no_decimal_mark_takes_that_of_the_others(tmp_path):
    held = write(tmp_path / "held.tsv", "site\tx\till\na\t1.200\tno\n")
    shards = read(tmp_path, "site\tx\till\na\t1.200\tno\na\t0,5\tyes\n", test_path=held)
    assert shards.test.x.tolist() == shards.train.x[:1].tolist()


def test_large_numbers_that_lie_close_stay_apart(tmp_path):
    shards = read(tmp_path, "site,x,ill\n" + "".join(f"a,{1_700_000_000 + n},{n % 2}\n" for n in range(60)))
    assert len({*shards.train.x[:, 0]}) == 60


def test_sparse_rows_long_cells_and_numbered_headers_are_read_and_titles_noted(tmp_path):
    sparse = read(tmp_path, "a,yes,,,,\na,no,1,2,3,4\n", column_names=["site", "ill", *"wxyz"])
    assert len(sparse.train) == 2
    assert len(read(tmp_path, CLEAN.replace("Zürich", "z" * 200_000), input_columns=["age"]).train) == 6
    assert len(load(table(tmp_path, "0,1,2\n5,6,2\n7,8,0\n", output_column=2), test_split=0).train) == 2
    assert load(table(tmp_path, "x,y\n1,y\n2,n\n", output_column="y")).labels == ("n", "y")
    assert "Skipped 2 lines above" in read(tmp_path, VARIANTS["a title"]).notes[0]


def test_real_titanic(real_data):
    source = {"type": "tabular", "path": real_data / "titanic/titanic_train.csv", "output_column": "Survived"}
    shards = load(source, test_split=0)
    assert np.bincount(shards.train.y).tolist() == [549, 342]
    assert "Name, Ticket, Cabin" in shards.notes[0]
    unlabelled = real_data / "titanic/titanic_test.csv"
    assert "has no column 'Survived'" in refusal(source | {"test_path": unlabelled})
