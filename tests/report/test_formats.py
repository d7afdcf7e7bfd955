import io
import re
from collections import Counter
from html.parser import HTMLParser

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from fedloom.core.errors import InputError
from fedloom.options.stopping import Target
from fedloom.report import files
from fedloom.report.comparison import Report, RunResult, SettingResult
from fedloom.report.markup import latex, markdown, print_report
from fedloom.report.plots import sweep as plots
from fedloom.report.tables import results
from tests.report.fake_results import run, setting, validated

pytestmark = pytest.mark.system

NAMES = [
    "<b>R&D</b> <img src=x>",
    "[bold]a[/b] :smile:",
    r"_lr $\frac{1$ 5% #2",
    "=1+1",
    "a | *b* `c` [d](e) www.f.gh",
    "α ~ 学习",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.addresses = Counter(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def report():
    settings = [setting(name, [0.7 + index / 50, 0.82], baselines=NAMES[:1]) for index, name in enumerate(NAMES)]
    settings[1].runs.append(run(2, [0.3, float("nan")], "diverged"))
    return Report("<i>50%</i>", validated(*settings), Target(value=0.8))


@pytest.fixture(scope="module")
def rendered(report):
    return files.render(report)


def test_the_page_is_self_contained_and_names_stay_text(report, rendered):
    page = Page(rendered["report.html"].decode())
    assert {*NAMES, report.name, "diverged"} <= set(page.texts)
    assert [page.tags[tag] for tag in ("b", "i", "img", "script")] == [0, 0, 1, 1]
    assert {address[:5] for address in page.addresses} == {"data:"}


def test_names_stay_text_in_markdown(report):
    page = Page(MarkdownIt().enable("table").render(markdown(report)))
    assert set(NAMES) <= set(page.texts)
    assert set(page.tags) == {"table", "thead", "tbody", "tr", "th", "td", "strong", "p"}


@pytest.mark.parametrize("width", [60, 80, 200])
def test_a_terminal_of_any_width_shows_every_name_and_number_whole(report, width):
    console = Console(file=io.StringIO(), width=width)
    print_report(report, console)
    shown = console.file.getvalue()
    assert [cell for line in results(report).rows for cell in line if cell not in shown] == []


def test_names_stay_text_in_latex(report):
    table = latex(results(report))
    assert r"\_lr \$\textbackslash{}frac\{1\$ 5\% \#2 & 2 &" in table
    assert "\n{[}bold{]}a" in table
    assert r"$\alpha$ \textasciitilde{}" in table
    lines = [line for line in table.splitlines() if line.endswith(r"\\")]
    assert [len(re.findall(r"(?<!\\)&", line)) for line in lines] == [8] * 7


def test_a_name_is_no_formula_in_csv_and_a_negative_number_stays_a_number(rendered):
    table = pd.read_csv(io.BytesIO(rendered["table.csv"]))
    assert table["setting"].tolist() == [f"'{name}" if name == "=1+1" else name for name in NAMES]
    assert table["test_accuracy_difference_low"].min() < 0
    assert pd.read_csv(io.BytesIO(rendered["runs.csv"]))["status"].tolist().count("diverged") == 1


def test_names_stay_text_in_plots(report, rendered):
    labels = [text.get_text() for text in plots.draw(report, ["round"]).legends[0].get_texts()]
    assert labels == [NAMES[0], f"{NAMES[1]} (1 diverged)", *NAMES[2:], "a run that diverged", "target"]
    assert rendered["curves.png"].startswith(b"\x89PNG")
    assert b"/Type3" not in rendered["curves_by_sim_time_s.pdf"]


def test_of_many_settings_the_baseline_and_the_best_are_drawn():
    settings = [setting(str(index), [index / 40], baselines=["0"]) for index in range(30)]
    assert [int(each.name) for each in plots.drawn_settings(Report("sweep", validated(*settings)))] == [
        0,
        *range(19, 30),
    ]


def test_a_sweep_in_which_nothing_finished_still_has_a_report():
    settings = [
        SettingResult("a", [RunResult(0, "failed", pd.DataFrame())], baselines=["a"]),
        SettingResult("b", [run(0, [0.1], "diverged")]),
    ]
    page = Page(files.render(Report("sweep", settings, Target(value=0.8)))["report.html"].decode())
    assert {"0 (1 failed)", "0 (1 diverged)"} <= set(page.texts)


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(InputError, match=r"taken.*--out"):
        files.write({"table.csv": b""}, tmp_path / "taken")
