"""The picture of a search: each trial's score against its value, with a panel for each setting and tuned option."""

import math
import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from fedloom.options.names import show_value
from fedloom.report.comparison import Report
from fedloom.report.plots.style import BLUE, GREY, ORANGE, RED, integer_ticks, literal_legend, new_figure
from fedloom.report.searches import SearchResult, TrialResult
from fedloom.report.tuning import option_names, searches_of
from fedloom.report.units import unit_of

MOST_PANELS = 24
_PANELS_ACROSS = 3
_WITHOUT_SCORE = 0.04
"""The height in a panel at which trials that have no score are marked."""
_MARKS: dict[str, dict[str, Any]] = {
    "stopped early": {"marker": "o", "color": GREY, "fillstyle": "none"},
    "finished": {"marker": "o", "color": BLUE},
    "winner": {"marker": "*", "color": ORANGE, "markersize": 15, "markeredgecolor": "black", "markeredgewidth": 0.6},
    "diverged or failed": {"marker": "x", "color": RED},
}


def panels_of(report: Report) -> list[tuple[str, SearchResult, str]]:
    """The panels to draw: for each tuned option of each setting, the setting's name, its search and the option."""
    return [(name, search, option) for name, search in searches_of(report).items() for option in search.ranges]


def draw_search(report: Report) -> Figure:
    """Draw the first panels of the report's searches, over one legend."""
    shown = panels_of(report)[:MOST_PANELS]
    names = option_names(report)
    across = min(len(shown), _PANELS_ACROSS)
    down = math.ceil(len(shown) / across)
    figure = new_figure(max(3.4 * across, 6.4), 2.6 * down + 0.5)
    for index, (name, search, option) in enumerate(shown, 1):
        panel = figure.add_subplot(down, across, index)
        panel.set_title(textwrap.fill(name, 40), loc="left", fontsize=10, parse_math=False)
        panel.set_xlabel(names[option], parse_math=False)
        _draw_trials(panel, search, option)
    handles = [Line2D([], [], linestyle="", **mark) for mark in _MARKS.values()]
    literal_legend(figure, handles, list(_MARKS), loc="outside lower center", ncols=len(_MARKS), fontsize=9)
    return figure


def _draw_trials(panel: Axes, search: SearchResult, option: str) -> None:
    range_ = search.ranges[option]
    unit = unit_of(search.metric, [])
    if range_.kind == "choice":
        labels = [textwrap.fill(show_value(value), 14) for value in range_.values]
        panel.set_xticks(range(len(labels)), labels, parse_math=False)
        panel.set_xlim(-0.5, len(labels) - 0.5)
    else:
        for end in range_.values:
            panel.axvline(end, color=GREY, linewidth=1, linestyle=":")
    if range_.kind == "log_uniform":
        panel.set_xscale("log")
        if range_.values[1] >= 10 * range_.values[0]:
            panel.xaxis.set_minor_formatter(NullFormatter())
    elif range_.kind == "integer":
        integer_ticks(panel.xaxis)

    for trial in sorted(search.trials, key=lambda trial: trial is search.best):
        x = range_.values.index(trial.values[option]) if range_.kind == "choice" else trial.values[option]
        if trial.score is not None:
            panel.plot(x, trial.score * unit.factor, **_MARKS[_kind(trial, search)])
        elif trial.status != "paused":
            panel.plot(x, _WITHOUT_SCORE, transform=panel.get_xaxis_transform(), **_MARKS["diverged or failed"])
    scores = [trial.score for trial in search.trials if trial.score is not None]
    # One loss on its way to diverging would flatten the rest.
    if scores and unit.factor == 1 and 0 < 100 * min(scores) < max(scores):
        panel.set_yscale("log")
    panel.margins(y=0.12)
    panel.set_ylabel(textwrap.fill(unit.title, 26), parse_math=False)
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)


def _kind(trial: TrialResult, search: SearchResult) -> str:
    """The key in `_MARKS` of a trial that has a score."""
    if trial is search.best:
        return "winner"
    return "finished" if trial.status == "finished" else "stopped early"
