"""The curves that go with the paper's table: a panel for each column, and a line for each row."""

import math

from matplotlib.figure import Figure

from fedloom.options.report import TO_TARGET
from fedloom.report.paper import PaperTable
from fedloom.report.plots.sweep import MOST_CURVES, draw_panel, figure_with_legend

MOST_PANELS = 16
_MOST_ACROSS = 4


def drawn_metric(table: PaperTable) -> str:
    """The table's first metric that has a curve. For costs alone, it is the one that the target is on."""
    usual = table.report.target.metric if table.report.target else table.report.metric
    return next((metric for metric in table.metrics if metric not in TO_TARGET), usual)


def draw_columns(table: PaperTable) -> Figure:
    """Draw the first columns and rows of the table. A row has the same style in every panel."""
    report = table.report
    metric = drawn_metric(table)
    columns = table.columns[:MOST_PANELS]
    names = table.rows[:MOST_CURVES]
    rows = math.ceil(len(columns) / _MOST_ACROSS)
    across = math.ceil(len(columns) / rows)
    lines = {name: [column.settings[name] for column in columns if name in column.settings] for name in names}
    figure = figure_with_legend(report, lines, metric, max(3.4 * across, 5.2), 3 * rows)
    for index, column in enumerate(columns):
        panel = figure.add_subplot(rows, across, index + 1)
        settings = {row: column.settings[name] for row, name in enumerate(names) if name in column.settings}
        draw_panel(panel, report, settings, report.options.x_axis, metric)
        if table.across:
            panel.set_title(column.heading, fontsize=10, parse_math=False)
        if index % across:
            panel.set_ylabel("")
    return figure
