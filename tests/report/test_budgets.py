"""The report shows where rows differ in clients, work or traffic."""

import io

import pytest
from rich.console import Console

from fedloom.options.stopping import Target
from fedloom.report import files
from fedloom.report.comparison import Report, SettingResult
from fedloom.report.markup import markdown, print_report
from fedloom.report.paper import PaperTable
from fedloom.report.tables import results
from tests.report.fake_results import run


def given(name, clients=10, epochs=20, megabytes=2.0, **details):
    """A setting of two rounds, in each of which one client drops out."""
    uploads = {"uploads_applied": [clients - 1, 2 * clients - 2], "uploads_dropped": [1, 2]}
    uploads |= {"uploads_rejected": 0, "uploads_discarded": 0}
    totals = {"client_epochs": [1, epochs], "bytes_up": [1, megabytes * 1e6], "bytes_down": 0}
    return SettingResult(name, [run(0, [0.1, 0.5], **uploads, **totals)], **details)


def test_rows_with_the_same_budget_get_no_word_on_it():
    report = Report("study", [given("a"), given("b", megabytes=2.001)])
    assert results(report).header == ["Setting", "Seeds", "Test accuracy (%)"]
    assert "budget" not in " ".join([*results(report).notes, *PaperTable(report).text().notes])


@pytest.mark.parametrize(
    ("change", "heading", "cells", "sentence"),
    [
        ({"clients": 2}, "Clients a round", ["10.0", "10.0", "2.0"], "Clients a round: 2.0 for c; 10.0 for a, b."),
        ({"epochs": 40}, "Client epochs", ["20.0", "20.0", "40.0"], "Client epochs: 20.0 for a, b; 40.0 for c."),
        ({"megabytes": 0}, "Traffic (MB)", ["2.00", "2.00", "0.00"], "Traffic (MB): 0.00 for c; 2.00 for a, b."),
    ],
)
def test_a_budget_that_differs_has_a_column_and_is_in_the_papers_caption(change, heading, cells, sentence):
    report = Report("study", [given("a"), given("b"), given("c", **change)])
    table = results(report)
    assert (table.header[3:], [row[3] for row in table.rows]) == ([heading], cells)
    assert PaperTable(report).text().notes[-2:] == ["The rows' budgets differ.", sentence]


def test_every_format_shows_it(monkeypatch):
    monkeypatch.setattr("fedloom.report.plots.sweep.encode", lambda figure, format: b"")
    report = Report("study", [given("a"), given("b", epochs=40, unused=["train.proximal_mu"])])
    console = Console(file=io.StringIO(), width=1000)
    print_report(report, console)
    texts = {name: content.decode() for name, content in files.render(report).items()}
    pages = [texts[name] for name in ("report.html", "table.tex", "paper_table.tex", "paper_table.md")]
    for text in (*pages, console.file.getvalue(), markdown(report)):
        assert "budgets differ" in text
        assert "40.0" in text
        assert "mu does not apply to b." in text
    for frame in (files.settings_frame(report), files.runs_frame(report), PaperTable(report).frame()):
        assert frame["client_epochs"].tolist() == [20, 40]
    assert files.settings_frame(report)["unused_options"].tolist() == ["", "train.proximal_mu"]


def test_in_the_papers_table_only_the_rows_of_one_column_are_held_against_each_other():
    def report_of(work):
        settings = [
            given(
                f"{variant} subset={share}", epochs=share * epochs, variant=variant, point={"data.subset": str(share)}
            )
            for variant, epochs in (("a", 100), ("b", work))
            for share in (1, 2)
        ]
        return Report("study", settings)

    assert PaperTable(report_of(100)).differing_budgets == []
    assert PaperTable(report_of(300)).text().notes[-1] == "Client epochs: 100 to 200 for a; 300 to 600 for b."


def test_where_runs_stop_at_the_target_work_and_traffic_are_results():
    settings = [given("a"), given("b", clients=2, epochs=4, megabytes=1)]
    report = Report("study", settings, Target(value=0.5), stops_at_target=True)
    assert PaperTable(report).differing_budgets == ["clients_per_round"]
