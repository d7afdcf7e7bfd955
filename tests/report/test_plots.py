import dataclasses
import io

import numpy as np
import pandas as pd
import pytest

from fedloom.data.shards import Spec, Split
from fedloom.engine.simulate import finish
from fedloom.report.pictures import run_pictures
from fedloom.report.plots.labels import label_distribution
from fedloom.report.plots.learning_curve import learning_curve
from fedloom.report.plots.panels import reusing_figures
from fedloom.report.plots.uploads import staleness_histogram, timeline
from tests import tiny
from tests.algorithms.support import experiment

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def run():
    strategy = {"fraction_of_clients_per_round": 1.0, "deadline_ms": 100}
    return tiny.start(experiment(strategy, 8, {"devices.dropout_rate": 0.2, "evaluation.every": 1}, broken=[2]))


@pytest.fixture(scope="module")
def result(run):
    return finish(run)


def rendered(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure


def keys(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def tops(layer, places):
    """The height of a stacked layer's upper edge over each of these bars."""
    points = np.concatenate([path.vertices for path in layer.get_paths()])
    return [points[abs(points[:, 0] - place) < 0.45, 1].max() for place in places]


def with_targets(shards, task, outputs, y, sizes, labels=()):
    train = Split(y, y, np.concatenate([[0], np.cumsum(sizes)]))
    return dataclasses.replace(shards, spec=Spec((1,), outputs, task), train=train, labels=labels)


def test_labels_by_client(run):
    y = np.array([0, 0, 0, 1, 1, 2])
    figure = rendered(
        label_distribution(with_targets(run.shards, "classification", 3, y, [4, 2], ("_a", "$b^$", "猫")))
    )
    by_size, by_category = figure.axes
    assert tops(by_size.collections[0], [0, 1]) == [4, 2]
    assert [tops(layer, [0, 1]) for layer in by_category.collections] == [[0.75, 0], [1, 0.5], [1, 1]]
    assert keys(figure) == ["'\\u732b'", "$b^$", "_a"]


def test_labels_of_a_million_clients_and_many_classes(run):
    y = np.random.default_rng(0).integers(62, size=3 * 10**6)
    labels = tuple(map(str, range(62)))
    figure = label_distribution(with_targets(run.shards, "classification", 62, y, np.full(10**6, 3), labels))
    assert figure.axes[0].get_title("left") == "100 of the 1,000,000 clients"
    assert len(keys(figure)) == 21


def test_regression_shows_ranges_of_the_target(run):
    figure = label_distribution(with_targets(run.shards, "regression", 1, np.arange(11.0)[:, None], [4, 7]))
    assert keys(figure) == ["from 8", "from 6", "from 4", "from 2", "from 0"]
    assert tops(figure.axes[1].collections[0], [0, 1]) == [0.5, 0]


def test_text_shows_the_commonest_tokens(run):
    y = np.array([[7, 7, 7, 3], [7, 3, 50_000, 7]])
    assert keys(label_distribution(with_targets(run.shards, "next_token", 50_257, y, [1, 1]))) == ["50000", "3", "7"]


def test_the_curve_is_the_history(result):
    by_round, by_time, loss, _ = rendered(learning_curve(result.history)).axes
    np.testing.assert_array_equal(by_round.lines[-1].get_xydata(), result.history[["round", "test_accuracy"]])
    np.testing.assert_array_equal(by_time.lines[-1].get_xydata(), result.history[["sim_time_s", "test_accuracy"]])
    assert [line.get_label() for line in loss.lines] == ["training", "test"]


def test_personal_scores_are_drawn_on_top_and_unseen_clients_beside_them(result):
    history = result.history.assign(personal_test_accuracy=0.9, unseen_test_accuracy=0.4)
    lines = rendered(learning_curve(history)).axes[0].lines
    assert max(lines, key=lambda line: line.get_linewidth()).get_label() == "test, personal models"
    assert {line.get_label(): line.get_ydata()[0] for line in lines}["test, unseen clients"] == 0.4


def test_a_long_regression_that_diverged():
    rounds = np.arange(1, 10_001)
    rmse = np.where(rounds < 9000, 1.01**rounds, np.inf)
    figure = rendered(learning_curve(pd.DataFrame({"round": rounds, "sim_time_s": 60.0 * rounds, "test_rmse": rmse})))
    by_round, by_time = figure.axes
    assert (by_round.get_ylabel(), by_round.get_yscale(), by_time.get_xlabel()) == ("RMSE", "log", "Simulated time (h)")
    assert len(by_round.lines[0].get_xdata()) <= 2000


def test_the_timeline_has_a_bar_for_each_task(result):
    figure = rendered(timeline(result.uploads))
    bars = [path.get_extents() for path in figure.axes[0].collections[0].get_paths()]
    np.testing.assert_allclose([bar.x0 for bar in bars], result.uploads["sent_time_s"])
    np.testing.assert_allclose([bar.x1 for bar in bars], result.uploads["time_s"], atol=0.003)
    np.testing.assert_allclose([bar.intervaly.mean() for bar in bars], result.uploads["client"], atol=1e-9)
    counts = result.uploads["outcome"].value_counts()
    assert keys(figure) == [f"{name} ({counts[name]})" for name in ("applied", "discarded", "dropped", "rejected")]


def test_a_crowded_timeline_is_sampled_but_counts_everyone():
    start = np.repeat(np.arange(100.0), 500)
    uploads = pd.DataFrame({"client": np.arange(50_000) % 500, "sent_time_s": start, "time_s": start + 1})
    by_client, load = rendered(timeline(uploads.assign(outcome="applied"))).axes
    assert by_client.get_title("left") == "100 of the 500 clients that took part"
    assert by_client.images[0].get_array().shape[0] == 100
    assert load.dataLim.y1 == pytest.approx(500)


def test_staleness_counts_every_upload_that_arrived():
    outcomes = ["applied", "applied", "applied", "discarded", "dropped"]
    (panel,) = rendered(staleness_histogram(pd.DataFrame({"staleness": [0, 0, 3, 1, 2], "outcome": outcomes}))).axes
    assert [list(bars.datavalues) for bars in panel.containers] == [[2, 0, 0, 1, 0], [0, 1, 0, 0, 0]]
    (panel,) = staleness_histogram(pd.DataFrame({"staleness": np.arange(10_000), "outcome": "applied"})).axes
    assert len(panel.patches) <= 60
    assert panel.containers[0].datavalues.sum() == 10_000


def test_nothing_to_show(result):
    assert timeline(result.uploads[:0]) is None
    assert staleness_histogram(result.uploads.assign(outcome="dropped")) is None
    assert learning_curve(result.history[["round", "sim_time_s", "epsilon"]]) is None


def png(figure):
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


@pytest.mark.system
def test_a_reused_figure_keeps_nothing_of_the_plot_before(run, result):
    y = np.arange(1005) % 3
    lopsided = with_targets(run.shards, "classification", 3, y, [1000, 5], ("a long name of a class", "b", "c"))
    exploding = result.history.assign(test_loss=1000.0 ** result.history["round"], personal_test_accuracy=0.9)
    crowded = pd.concat([result.uploads] * 100, ignore_index=True)
    all_applied = result.uploads.assign(outcome="applied", staleness=9)
    for plot, before, shown in [
        (label_distribution, lopsided, run.shards),
        (learning_curve, exploding, result.history),
        (timeline, crowded, result.uploads),
        (staleness_histogram, result.uploads, all_applied),
    ]:
        with reusing_figures():
            png(figure := plot(before))
            assert plot(shown) is figure
            reused = png(figure)
        assert reused == png(plot(shown)), plot.__name__


def test_the_longest_labels_fit_in_the_margins(run):
    y = np.arange(2_000_001) % 30
    shards = with_targets(run.shards, "classification", 30, y, [2_000_000, 1], tuple(f"{n:W>30}" for n in range(30)))
    lines = ("train", "validation", "peers_test", "unseen_test", "personal_validation", "test", "personal_test")
    history = pd.DataFrame({"round": [1, 10**6], "sim_time_s": 1.0} | {f"{n}_loss": [1e-4, 1e5] for n in lines})
    for figure in label_distribution(shards), learning_curve(history):
        drawn = figure.get_tightbbox()
        assert figure.bbox_inches.contains(*drawn.min)
        assert figure.bbox_inches.contains(*drawn.max)
        assert not any(figure.legends[0].get_window_extent().overlaps(panel.bbox) for panel in figure.axes)


def test_a_picture_is_drawn_again_only_if_what_it_shows_differs(run, result):
    first = run_pictures(run.shards.url, result.history, result.uploads, result.clients)
    later = result.uploads.assign(time_s=result.uploads["time_s"] + 1)
    second = run_pictures(run.shards.url, result.history.assign(test_loss=9.0), later, result.clients)
    assert {name for name in first if first[name] is second[name]} == {"label_distribution.png", "staleness.png"}
    assert {name for name in first if first[name] != second[name]} == {"learning_curve.png", "timeline.png"}
