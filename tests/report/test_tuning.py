import pytest

from fedloom.options.tuning import Range
from fedloom.report import files, tuning
from fedloom.report.comparison import Report
from fedloom.report.markup import markdown
from fedloom.report.searches import SearchResult, TrialResult
from tests.report.fake_results import setting

RATE = "train.optimizer.learning_rate"
RATES = Range("log_uniform", [1e-4, 1.0])


def search(range_, winner, *others, option=RATE):
    trials = [
        TrialResult(number=at, values={option: value}, status="pruned", rounds=1, score=0.5, run_id=f"run{at}")
        for at, value in enumerate([winner, *others])
    ]
    trials[0] = trials[0].model_copy(update={"status": "finished", "rounds": 9, "score": 0.875})
    return SearchResult(metric="validation_accuracy", ranges={option: range_}, trials=trials, winner=0, is_over=True)


@pytest.mark.parametrize(
    ("range_", "values", "edge"),
    [
        (RATES, [0.01, 0.001, 0.1], None),
        (RATES, [0.0005, 0.0002, 0.1], None),
        (RATES, [0.5, 0.9, 0.001], "upper"),
        (RATES, [0.0002, 0.0001, 0.1], "lower"),
        (RATES, [0.1, 0.001], "upper"),
        (Range("integer", [1, 5]), [5, 1, 4], "upper"),
        (Range("choice", [0.1, 0.01, 1]), [0.01, 0.1, 1], "lower"),
        (Range("choice", [0.1, 0.01, 1]), [0.1, 0.01, 1], None),
        (Range("choice", ["sgd", "adam", "adamw"]), ["sgd", "adam"], None),
    ],
)
def test_a_winner_is_at_the_edge_in_the_outer_tenth_or_if_no_trial_lay_beyond(range_, values, edge):
    assert search(range_, *values).edge(RATE) == edge


@pytest.mark.system
def test_the_report_gives_the_winners_their_warnings_and_every_trial():
    models = Range("choice", [{"type": "mlp", "hidden": [8]}, "linear"])
    report = Report(
        "study",
        [
            setting("$a$", [0.8], search=search(RATES, 0.9, 0.01)),
            setting("b", [0.7], search=search(models, *models.values, option="model")),
            setting("untuned", [0.6]),
        ],
    )
    table = tuning.winners(report)
    assert table.header == ["Setting", "learning_rate", "model", "Validation accuracy (%)", "Trials"]
    assert table.rows == [
        ["$a$", "0.9", "–", "87.50", "1 finished, 1 pruned"],
        ["b", "–", "mlp(hidden=[8])", "87.50", "1 finished, 1 pruned"],
    ]
    assert table.warnings == {(0, 1)}
    trials = tuning.trials_frame(report)
    assert trials[["setting", "winner"]].to_numpy().tolist() == [["$a$", 1], ["$a$", 0], ["b", 1], ["b", 0]]
    assert trials[RATE].tolist()[:2] == [0.9, 0.01]

    rendered = files.render(report)
    assert {"search.png", "search.pdf", "winners.tex", "trials.csv"} <= set(rendered)
    assert f"The best {RATE} lies at the upper edge of [0.0001, 1.0] for $a$." in rendered["report.html"].decode()
    assert "lies at the upper edge" in markdown(report)


def test_a_sweep_that_tunes_nothing_has_no_trials():
    report = Report("study", [setting("untuned", [0.6])])
    assert tuning.winners(report) is None
    assert tuning.trials_frame(report)["status"].tolist() == []
