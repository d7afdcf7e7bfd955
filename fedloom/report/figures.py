"""Curves with bands, against round, simulated time, traffic and client epochs."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from fedloom.report.comparison import COSTS, FINAL, Report, Row
from fedloom.report.curves import mean_curve, points
from fedloom.report.units import unit_of

AXES = ("round", *COSTS)
MOST_CURVES = 12

# Okabe and Ito's palette, less its yellow. The dashes keep curves apart in black-and-white print.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
_DASHES = ("solid", (0, (5, 1.5)), (0, (6, 1.5, 1, 1.5)), (0, (2.5, 1.2)), (0, (4, 4)), (0, (9, 2)))
_GREY = "#666666"
_LOG_FROM_RATIO = 4
_UNDATED: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


def drawn_rows(report: Report) -> list[Row]:
    """All settings, or of too many each variant's best, the best's baseline, and the next best."""
    if len(report.rows) <= MOST_CURVES:
        return report.rows
    baseline = report.baseline_of(report.best) if report.best else None
    leaders = report.ranked(list(report.best_by_variant.values()))
    by_merit = [*filter(None, [baseline]), *leaders, *report.ranked(report.rows), *report.rows]
    chosen = list(dict.fromkeys(row.name for row in by_merit))[:MOST_CURVES]
    return [row for row in report.rows if row.name in chosen]


def draw(report: Report, axes: Sequence[str] = AXES) -> Figure:
    """A panel for each of `axes`, two abreast, over one legend."""
    rows = drawn_rows(report)
    columns = min(len(axes), 2)
    lines = -(-len(axes) // columns)
    handles, labels = _legend(report, rows)
    widest = max(len(line) for label in labels for line in label.splitlines())
    abreast = max(1, min(len(labels), 68 * columns // (widest + 9)))
    legend_height = 0.2 * -(-sum(label.count("\n") + 1 for label in labels) // abreast)

    figure = Figure(
        figsize=(5.2 * columns, 3.3 * lines + legend_height), layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08)
    )
    for index, axis in enumerate(axes, start=1):
        _panel(figure.add_subplot(lines, columns, index), report, rows, axis)
    legend = figure.legend(
        handles, [""] * len(labels), loc="outside lower center", ncols=abreast, frameon=False, fontsize=9
    )
    # Set afterwards: a label is not to be dropped for a leading _, nor read as mathematics for its $.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, usetex=False)
    return figure


def encode(figure: Figure, format: str) -> bytes:
    content = io.BytesIO()
    # Conferences refuse the Type 3 fonts that are the default.
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "fedloom"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(content, format=format, dpi=150, metadata=_UNDATED[format])
    # Laying it out is half the work, and the next format can keep the result.
    figure.set_layout_engine("none")
    return content.getvalue()


def _style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def _legend(report: Report, rows: list[Row]) -> tuple[list[Artist], list[str]]:
    entries: list[tuple[Artist, str]] = []
    for index, row in enumerate(rows):
        diverged = f" ({count} diverged)" if (count := row.statuses["diverged"]) else ""
        entries.append((Line2D([], [], **_style(index)), textwrap.fill(row.name + diverged, 56)))
    if any(row.statuses["diverged"] for row in rows):
        entries.append((Line2D([], [], color=_GREY, linewidth=0.7, marker="x"), "a run that diverged"))
    if report.target_is_on_metric:
        entries.append((Line2D([], [], color=_GREY, linewidth=1, linestyle=":"), "target"))
    return [handle for handle, _ in entries], [label for _, label in entries]


def _panel(panel: Axes, report: Report, rows: list[Row], axis: str) -> None:
    curves = [mean_curve(row.runs, axis, report.metric) for row in rows]
    ends = [float(curve.x[-1]) for curve in curves if curve]
    across, up = unit_of(axis, ends), report.units[FINAL]

    for index, curve in enumerate(curves):
        if curve:
            marker = "o" if len(curve.x) == 1 else None
            panel.plot(curve.x * across.factor, curve.mean * up.factor, marker=marker, **_style(index))
    if report.target and report.target_is_on_metric:
        panel.axhline(report.target.value * up.factor, color=_GREY, linewidth=1, linestyle=":")
    if any(curves):
        # The means set the scale: a band over two seeds, or a diverging loss, would flatten them.
        panel.margins(y=0.1)
        panel.set_ylim(panel.get_ylim())

    for index, (row, curve) in enumerate(zip(rows, curves, strict=True)):
        colour = _style(index)["color"]
        if curve and curve.margin is not None:
            low, high = ((curve.mean + sign * curve.margin) * up.factor for sign in (-1, 1))
            panel.fill_between(curve.x * across.factor, low, high, color=colour, alpha=0.1, linewidth=0)
        for run in row.runs:
            if run.status == "diverged" and len((known := points(run, axis, report.metric))[0]):
                x, y = known[0] * across.factor, known[1] * up.factor
                y = np.clip(y, *panel.get_ylim()) if any(curves) else y
                panel.plot(x, y, color=colour, linewidth=0.7, marker="x", markevery=[-1], clip_on=False)

    if ends and 0 < _LOG_FROM_RATIO * min(ends) < max(ends):
        panel.set_xscale("log")
        panel.xaxis.set_minor_formatter(NullFormatter())
    else:
        panel.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=axis == "round"))
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    panel.set_xlabel(across.title)
    panel.set_ylabel(up.title, parse_math=False)
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
