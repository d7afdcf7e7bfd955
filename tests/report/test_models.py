"""Whose scores a row shows, where some settings have personal models and some do not."""

import math

import pandas as pd
import pytest

from fedloom.options.report import ReportOptions
from fedloom.options.stopping import Target
from fedloom.report.comparison import FINAL, Report, SettingResult
from fedloom.report.files import settings_frame
from fedloom.report.paper import PaperTable
from fedloom.report.plots.columns import draw_columns
from fedloom.report.plots.learning_curve import learning_curve
from fedloom.report.tables import results
from tests.report.fake_results import run

NONE = [math.nan] * 2
RUNS = {
    "FedAvg": run(0, [0.4, 0.6], test_dice=[0.3, 0.5], estimated_client_accuracy_mean=[0.4, 0.6]),
    "FedPer": run(0, NONE, personal_test_accuracy=[0.8, 0.9], personal_test_dice=[0.7, 0.95]),
    "Ditto": run(0, [0.2, 0.3], test_dice=[0.1, 0.2], personal_test_accuracy=[0.5, 0.8], personal_test_dice=[0.6, 0.7]),
}


def report_of(runs=RUNS, target=None, **options):
    settings = [SettingResult(name, [each], name, ["FedAvg"]) for name, each in runs.items()]
    return Report("study", settings, target, options=ReportOptions(**options))


@pytest.mark.parametrize("metric", ["test_dice", "personal_test_dice"])
def test_either_name_of_a_score_means_the_model_that_the_clients_use(metric):
    report = report_of(target=Target(metric=metric, value=0.65), metrics=[metric, "round_to_target"])
    paper = PaperTable(report)
    table = paper.text()
    assert table.rows == [["FedAvg", "0.5000", "missed"], ["FedPer", "0.9500", "1.0"], ["Ditto", "0.7000", "2.0"]]
    assert table.bold == {(1, 1), (1, 2)}
    assert "personal models for FedPer, Ditto, and the global model for FedAvg" in " ".join(table.notes)
    assert report.difference(report.settings[1], FINAL).mean == pytest.approx(0.45)
    for models in (paper.frame()["model"], settings_frame(report)["model"], [row[-1] for row in results(report).rows]):
        assert list(models) == ["global", "personal", "personal"]
    figure = draw_columns(paper)
    assert [line.get_ydata()[-1] for line in figure.axes[0].lines] == [0.5, 0.95, 0.7, 0.65]
    assert figure.legends[0].get_texts()[0].get_text() == "FedAvg (global model)"


def test_the_global_models_can_be_compared_on_request_and_the_request_taken_back():
    report = report_of(model="global")
    assert PaperTable(report).text().rows == [["FedAvg", "60.00"], ["FedPer", "–"], ["Ditto", "30.00"]]
    assert report.changed(ReportOptions(), None).metric == "personal_test_accuracy"


def test_no_global_score_stands_in_for_a_personal_one_that_a_run_lacks():
    runs = {
        "FedAvg": run(0, [0.6], test_macro_f1=[0.5]),
        "FedPer": run(0, [0.3], test_macro_f1=[0.26], personal_test_accuracy=[0.99]),
    }
    table = PaperTable(report_of(runs, metrics="test_macro_f1")).text()
    assert (table.rows, table.bold) == ([["FedAvg", "50.00"], ["FedPer", "–"]], set())


def test_an_estimate_does_not_stand_in_for_a_measurement():
    runs = RUNS | {"FedPer": run(0, [math.nan], personal_test_accuracy=[0.9], personal_accuracy_mean=[0.85])}
    assert [row[1] for row in PaperTable(report_of(runs, metrics="personal_accuracy_mean")).text().rows[:2]] == [
        "–",
        "85.00",
    ]


def test_a_runs_curves_lead_with_the_users_own_metric():
    figure = learning_curve(pd.DataFrame(RUNS["FedPer"].history))
    assert [panel.get_ylabel() for panel in figure.axes[::2]] == ["Dice", "Accuracy"]
    assert [line.get_label() for line in figure.axes[0].lines] == ["test, personal models"]


def test_a_backdoor_is_measured_on_the_models_in_use_and_less_is_better():
    runs = {
        "FedAvg": run(0, [0.6], backdoor_accuracy=[0.9]),
        "FedPer": run(0, [math.nan], personal_test_accuracy=[0.9], personal_backdoor_accuracy=[0.2]),
    }
    table = PaperTable(report_of(runs, metrics="backdoor_accuracy")).text()
    assert (table.rows, table.bold) == ([["FedAvg", "90.00"], ["FedPer", "20.00"]], {(1, 1)})
