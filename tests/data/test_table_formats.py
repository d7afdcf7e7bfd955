"""JSON Lines and Excel give what CSV gives, and a table can have several labels a row."""

import json
import zipfile

import openpyxl
import pandas as pd
import pytest

from tests.data.helpers import content, load, refusal, write

HEADER = ["age", "dose", "smokes", "town", "y"]
ROWS = [[30, 1.234, True, "Köln", "a"], [41, None, False, "007", "b"], [52, 1e-7, True, "Köln", "b"]]


def table(path, **options):
    return {"type": "tabular", "path": path, "output_column": "y"} | options


def json_lines(path, rows, header=HEADER):
    objects = ({name: cell for name, cell in zip(header, row, strict=True) if cell is not None} for row in rows)
    return write(path, "".join(json.dumps(each) + "\n" for each in objects))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def edited(path, old, new):
    """The workbook with some of its XML replaced, as other programs than openpyxl write it."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in data for data in members.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(old, new))
    return path


@pytest.fixture
def expected(tmp_path):
    pd.DataFrame(ROWS, columns=HEADER).to_csv(tmp_path / "clean.csv", index=False)
    return content(load(table(tmp_path / "clean.csv")))


def test_json_lines_give_what_csv_gives(tmp_path, expected):
    path = json_lines(tmp_path / "folder/a.jsonl", ROWS)
    assert content(load(table(path.parent))) == expected
    for encoding in "utf-8-sig", "utf-16":
        text = "\r\n" + path.read_text().replace("\n", "\r\n\r\n")
        assert content(load(table(write(tmp_path / "b.json", text.encode(encoding))))) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"age": 1, "y": "a"', "line 4 is not one JSON object"),
        ("[1, 2]", "line 4 is not one JSON object"),
        ('{"age": 1, "age": 2, "y": "a"}', "a key twice"),
        ('{"town": "\\ud800", "y": "a"}', "line 4 is not one JSON object"),
        ('{"Age": 1, "y": "a"}', "line 4 has 'Age', but earlier lines have 'age'"),
        ('{"age": [1], "y": "a"}', "line 4: 'age' holds lists or records"),
        ('{"age": 1}', "line 4: 'y' is missing"),
        ('{"age": Infinity, "y": "a"}', "line 4: 'age' is 'Infinity'"),
        ('{"age": "1,234", "y": "a"}', "line 4: 'age' is '1,234', as text"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, line, cause):
    path = json_lines(tmp_path / "a.jsonl", ROWS)
    assert cause in refusal(table(write(path, path.read_text() + line)))


@pytest.mark.parametrize("orient", ["index", "columns"])
def test_other_json_is_named(tmp_path, orient):
    pd.DataFrame(ROWS, columns=HEADER).to_json(tmp_path / "a.json", orient=orient)
    assert "is JSON, but not JSON Lines" in refusal(table(tmp_path / "a.json"))


def test_a_workbook_gives_what_csv_gives_wherever_its_table_lies(tmp_path, expected):
    moved = [["Survey"], [], *([None, None, *row] for row in [HEADER, *ROWS])]
    path = workbook(tmp_path / "a.xlsx", notes=[["Made by", "Ann"]], data=moved)
    assert content(load(table(path))) == expected
    assert content(load(table(edited(path, b'ref="A1:G6"', b'ref="A1:A1"')))) == expected
    total = workbook(tmp_path / "b.xlsx", data=[*moved, [None, None, "Total", 5, None, None, "a"]])
    assert "sheet 'data', row 7 looks like a total" in refusal(table(total))


def test_of_several_sheets_that_fit_one_must_be_named(tmp_path, expected):
    path = workbook(tmp_path / "a.xlsx", old=[HEADER, *ROWS[:2]], new=[HEADER, *ROWS])
    assert "Name one in data.source.sheet" in refusal(table(path))
    assert content(load(table(path, sheet="new"))) == expected
    assert "Did you mean 'new'" in refusal(table(path, sheet="New"))


def test_a_formula_counts_as_its_result_and_is_refused_without_one(tmp_path, expected):
    path = workbook(tmp_path / "a.xlsx", data=[HEADER, ROWS[0], ["=40+1", *ROWS[1][1:]], ROWS[2]])
    assert "cell A3 is a formula without a stored result" in refusal(table(path))
    assert content(load(table(edited(path, b"<f>40+1</f><v />", b"<f>40+1</f><v>41</v>")))) == expected


def test_a_wrong_workbook_is_named(tmp_path):
    def cause(*row):
        return refusal(table(workbook(tmp_path / "a.xlsx", data=[HEADER, *ROWS, row])))

    assert "sheet 'data', row 5: 'age' is '#DIV/0!'" in cause("#DIV/0!", 1, True, "x", "a")
    assert "row 5 has 6 cells" in cause(*ROWS[0], "a remark")
    path = workbook(tmp_path / "a.xlsx", data=[HEADER, *ROWS])
    assert "truncated" in refusal(table(write(tmp_path / "cut.xlsx", path.read_bytes()[:-99])))
    assert "expands to more than" in refusal(table(edited(path, b"<t>007", b"<t>" + b" " * 2**26)))


TAGS = [["cat", "dog"], [], ["dog"], ["bird", "cat"]]
FLAGS = [[0, 1, 1], [0, 0, 0], [0, 0, 1], [1, 1, 0]]


def test_several_labels_as_columns_as_lists_or_in_one_cell(tmp_path):
    frame = pd.DataFrame({"x": range(4), "y": TAGS})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_csv(tmp_path / "lists.csv", index=False)
    frame.assign(y=[" | ".join(tags) for tags in TAGS]).to_csv(tmp_path / "joined.csv", index=False)
    pd.DataFrame(FLAGS, columns=["bird", "cat", "dog"]).assign(x=range(4)).to_csv(tmp_path / "flags.csv", index=False)
    for name, options in {
        "a.parquet": {"task": "multi_label"},
        "a.jsonl": {"task": "multi_label"},
        "lists.csv": {"label_separator": ","},
        "joined.csv": {"label_separator": "|"},
        "flags.csv": {"output_column": ["bird", "cat", "dog"]},
    }.items():
        shards = load(table(tmp_path / name, **options), test_split=0)
        assert (shards.spec.task, shards.labels) == ("multi_label", ("bird", "cat", "dog"))
        assert shards.train.y.tolist() == FLAGS
    assert "label_separator" in refusal(table(tmp_path / "joined.csv", task="multi_label"))
    assert "set task to multi_label" in refusal(table(tmp_path / "a.jsonl"))


def test_several_output_columns_may_be_one_hot_or_quantities(tmp_path):
    def source(rows, **options):
        return table(write(tmp_path / "a.csv", f"x,a,b\n{rows}"), output_column=["a", "b"], **options)

    shards = load(source("1,0,1\n2,TRUE,0.0\n"), test_split=0)
    assert (shards.labels, shards.train.y.tolist()) == (("a", "b"), [1, 0])
    assert load(source("1,0,1.5\n2,1,7\n"), test_split=0).train.y.tolist() == [[0, 1.5], [1, 7]]
    assert "line 3: 'b' is ''" in refusal(source("1,1,1\n2,1,\n"))
    assert "line 2: 2 of the output columns" in refusal(source("1,1,1\n2,1,0\n", task="classification"))


def test_merged_cells_are_refused_below_the_header(tmp_path, expected):
    def merged(cells):
        path = workbook(tmp_path / "a.xlsx", data=[["Survey"], HEADER, *ROWS])
        return table(
            edited(path, b"</sheetData>", b'</sheetData><mergeCells><mergeCell ref="%s"/></mergeCells>' % cells)
        )

    assert content(load(merged(b"A1:E1"))) == expected
    assert "the cells B3:B4 are merged" in refusal(merged(b"B3:B4"))


def test_decimal_commas_in_text_are_read_unless_there_are_numbers_too(tmp_path):
    def source(*values):
        return table(workbook(tmp_path / "a.xlsx", data=[["x", "y"], *enumerate(values)]), task="regression")

    assert load(source("1,5", "1,250"), test_split=0).train.y.ravel().tolist() == [1.5, 1.25]
    assert "row 2: 'y' is '1,5'" in refusal(source("1,5", 1.234))


def test_listed_labels_have_one_spelling_and_an_empty_row_is_no_example(tmp_path):
    text = "age,y\n1,é|b\n2,e\u0301\n"
    source = table(write(tmp_path / "a.csv", text), label_separator="|")
    assert load(source).labels == ("b", "é")
    write(source["path"], text + "-,\n")
    assert "line 4 has neither inputs nor labels" in refusal(source)
