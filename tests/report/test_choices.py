"""What the report chooses, on which rows, and where it chooses nothing."""

import dataclasses
import math

import numpy as np
import pytest

from fedloom.options.report import ReportOptions
from fedloom.options.stopping import Target
from fedloom.report.captions import advice, notes
from fedloom.report.comparison import Report, SettingResult
from fedloom.report.criteria import MainScores
from fedloom.report.files import settings_frame
from fedloom.report.paper import PaperTable
from fedloom.report.plots.sweep import drawn_settings
from fedloom.report.tables import differences, results
from tests.report.fake_results import run

BASELINES = ["FedAvg rate=1", "FedAvg rate=2"]
VALIDATION = {"FedAvg rate=1": 0.5, "FedAvg rate=2": 0.6, "Ours rate=1": 0.8, "Ours rate=2": 0.7}


def grid(tests=(0.9, 0.6, 0.7, 0.8), validated=VALIDATION, **details):
    """Two methods at two rates, of which the test rows favour other ones than the validation rows do."""
    settings = []
    for name, test in zip(VALIDATION, tests, strict=True):
        columns = {"validation_accuracy": [0.1, VALIDATION[name]]} if name in validated else {}
        runs = [run(0, [0.1, test], **columns)]
        settings.append(SettingResult(name, runs, name.split()[0], BASELINES, {"rate": name[-1]}, **details))
    return settings


def choices(report):
    baselines = [[each.name for each in report.baselines_of(setting)] for setting in report.settings]
    chosen = (report.best, report.best_by_variant, drawn_settings(report))
    return [[each.name for each in settings] for settings in chosen], baselines


def test_no_test_score_changes_a_choice_even_one_that_is_not_finite():
    expected = choices(Report("study", grid()))
    assert expected[0][:2] == [["Ours rate=1"], ["FedAvg rate=2", "Ours rate=1"]]
    assert expected[1] == [["FedAvg rate=2"]] * 4
    draws = np.random.default_rng(0)
    for _ in range(20):
        tests = draws.choice([0.1, 0.4, 0.7, 0.95, math.nan, math.inf], 4)
        assert choices(Report("study", grid(tests), Target(value=0.5))) == expected


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        (grid(validated=()), "set data.validation_split"),
        (grid(validated=["FedAvg rate=1", "Ours rate=1"]), "set data.validation_split"),
        (grid(test_rows="redrawn"), "set data.seed"),
        (grid(stops_on_test=True), "give stop.target a metric on validation rows"),
    ],
    ids=["no validation", "some lack it", "redrawn", "stopped on test"],
)
def test_where_test_rows_would_decide_nothing_is_chosen(settings, remedy):
    report = Report("study", settings)
    frame = settings_frame(report)
    assert not frame["best"].any()
    assert "baseline" not in frame
    assert results(report).bold == PaperTable(report).text().bold == set()
    assert "No best setting is chosen" in " ".join(notes(report))
    assert remedy in " ".join(advice(report))
    assert [row[:3] for row in differences(report).rows] == [
        ["Ours rate=1", "FedAvg rate=1", "-20.00"],
        ["Ours rate=1", "FedAvg rate=2", "+10.00"],
        ["Ours rate=2", "FedAvg rate=1", "-10.00"],
        ["Ours rate=2", "FedAvg rate=2", "+20.00"],
    ]


def test_a_method_competes_for_bold_with_the_setting_that_validation_rows_chose():
    table = PaperTable(Report("study", grid())).text()
    assert [table.rows[row] for row, _ in table.bold] == [["Ours rate=1", "70.00"]]


def test_methods_on_a_grid_are_no_settings_of_one():
    scores = {"FedAvg": 0.5, "SCAFFOLD": 0.7}
    settings = [SettingResult(name, [run(0, [score])], point={"strategy": name}) for name, score in scores.items()]
    assert PaperTable(Report("study", settings)).text().bold == {(1, 1)}


def test_a_baseline_on_other_data_is_not_chosen_on_rows_that_may_be_tested_here():
    *others, last = grid()
    report = Report("study", [*others, dataclasses.replace(last, data="other")])
    assert [each.name for each in report.baselines_of(report.settings[-1])] == BASELINES


def scored(name, accuracy, gap):
    columns = {"validation_accuracy": [accuracy], "test_gap": [gap], "validation_gap": [gap]}
    return SettingResult(name, [run(0, [accuracy], **columns)])


@pytest.mark.parametrize(
    ("mains", "options", "metric", "best"),
    [
        ({}, {}, "test_accuracy", ["accurate"]),
        ({"named": ["gap"], "lower_is_better": {"gap": True}}, {"metrics": "test_accuracy"}, "test_gap", ["close"]),
        ({"named": ["gap"]}, {}, "test_gap", []),
        ({"own": ["gap"]}, {"better": {"test_gap": "lower"}}, "test_gap", ["close"]),
        ({}, {"metrics": ["epsilon", "test_gap"], "better": {"test_gap": "lower"}}, "test_gap", ["close"]),
    ],
)
def test_the_best_is_chosen_by_the_metric_that_was_asked_for_or_not_at_all(mains, options, metric, best):
    settings = [scored("accurate", 0.9, 5.0), scored("close", 0.8, 1.0)]
    report = Report("study", settings, options=ReportOptions(**options), mains=MainScores(**mains))
    assert (report.metric, [each.name for each in report.best]) == (metric, best)


def test_a_target_is_met_in_the_direction_of_the_main_metric():
    settings = [scored("accurate", 0.9, 5.0), scored("close", 0.8, 1.0)]
    mains = MainScores(named=["gap"], lower_is_better={"gap": True})
    report = Report("study", settings, Target(metric="test_gap", value=2), mains=mains)
    assert [report.reached(each) for each in report.settings] == [0, 1]
    assert "test_gap ≤ 2" in " ".join(notes(report))


def test_each_task_of_a_sweep_is_shown_by_its_own_metric():
    fitted = SettingResult("prices", [run(0, [math.nan], test_rmse=[2.0], test_loss=[4.0])], data="prices")
    sorted_ = SettingResult("digits", [run(0, [0.9], test_loss=[0.3])], data="digits")
    table = PaperTable(Report("study", [sorted_, fitted]))
    assert table.leads
    assert table.text().rows == [["digits", "90.00", "–"], ["prices", "–", "2.000"]]


def test_the_values_of_different_losses_are_not_ranked():
    def trained(loss, value):
        each = run(0, [0.5], test_loss=[value], validation_loss=[value])
        return SettingResult(loss, [dataclasses.replace(each, options={"train.loss": loss})])

    report = Report("study", [trained("null", 0.9), trained("mine:focal", 0.1)], mains=MainScores(named=["loss"]))
    assert (report.best, PaperTable(report).text().bold) == ([], set())
    assert "losses are different functions" in " ".join(notes(report))
