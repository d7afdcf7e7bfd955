"""The colours and the helpers for axes and legends that all the plots share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import FuncFormatter, MaxNLocator

from fedloom.core.numeric import Array

# Okabe and Ito's palette, which colour-blind readers can tell apart, less its yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
BLUE, RED, GREEN, PURPLE, ORANGE, LIGHT_BLUE, BLACK = COLOURS
GREY = "#666666"
DPI = 120


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=DPI, layout="constrained")


def label_axes(panel: Axes, x_label: str, y_label: str, title: str = "") -> None:
    panel.set(xlabel=x_label, ylabel=y_label)
    panel.set_title(title, loc="left", fontsize=10, y=1)  # Without `y` it measures all that is in the panel.
    panel.spines[["top", "right"]].set_visible(False)


def integer_ticks(axis: Axis, most: int = 7) -> None:
    axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:z,.0f}"))


def literal_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str], **options: Any) -> Legend:
    """Add a legend of a user's names. Matplotlib would drop one with a leading _, and read a $ as mathematics."""
    legend = figure.legend(handles, [""] * len(labels), frameon=False, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, usetex=False)
    return legend


def time_unit(longest_s: float) -> tuple[str, float]:
    """The label of an axis of simulated time, and the seconds in its unit."""
    if longest_s >= 3 * 3600:
        return "Simulated time (h)", 3600
    if longest_s >= 600:
        return "Simulated time (min)", 60
    return "Simulated time (s)", 1


def evenly_spaced(length: int, most: int) -> Array:
    """At most `most` indices below `length`, evenly spaced from the first to the last."""
    return np.unique(np.linspace(0, length - 1, most).round().astype(int))
