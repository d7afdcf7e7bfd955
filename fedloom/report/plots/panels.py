"""The figures of a run's pictures, made to be quick: every cell of a sweep draws several.

Matplotlib spends most of a small plot on fitting the layout, and on building the axes and their ticks. So the margins
are fixed, and `reusing_figures` wipes a figure for the next plot of its shape.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.transforms import offset_copy

from fedloom.report.plots.style import DPI

# In inches. The left margin has room for a label beside "1,000,000".
_LEFT = 1.1
_RIGHT = 0.3
_TOP = 0.3
_BOTTOM = 0.5
_GAP = 0.2
_TICKS = 0.28

_is_reusing = ContextVar("is_reusing", default=False)
# Matplotlib is not safe in threads, and a worker may have several.
_drawing = threading.Lock()


@contextlib.contextmanager
def reusing_figures() -> Iterator[None]:
    """Draw on the figures of earlier plots. Save each plot before making the next."""
    with _drawing:
        token = _is_reusing.set(True)
        try:
            yield
        finally:
            _is_reusing.reset(token)


def new_panels(
    plot: str, width: float, height: float, rows: tuple[float, ...] = (1,), columns: int = 1
) -> tuple[Figure, Any]:
    """An empty figure for the plot of this name, and its grid of panels. `rows` are their relative heights.

    The panels of a column share their x axis, and those of a row their y axis.
    """
    build = _kept if _is_reusing.get() else _build
    figure, panels = build(plot, width, height, rows, columns)
    figure.legends.clear()
    for panel in panels.flat:
        for artist in [*panel.lines, *panel.collections, *panel.patches, *panel.images, panel.get_legend()]:
            if artist:
                artist.remove()
        panel.containers.clear()
        panel.set(xscale="linear", yscale="linear", autoscale_on=True)  # A scale brings its default ticks.
        panel.relim()
    figure.subplots_adjust(right=1 - _RIGHT / width, top=1 - _TOP / height)
    return figure, panels


def make_room(figure: Figure, legend: Legend, side: str) -> None:
    """Widen the `top` or the `right` margin by a legend that lies there."""
    box = legend.get_window_extent().transformed(figure.transFigure.inverted())
    if side == "top":
        figure.subplots_adjust(top=figure.subplotpars.top - box.height)
    else:
        figure.subplots_adjust(right=figure.subplotpars.right - box.width)


def _build(plot: str, width: float, height: float, rows: tuple[float, ...], columns: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), dpi=DPI, layout="none")  # type: ignore[arg-type]
    FigureCanvasAgg(figure)  # It keeps its renderer, and with that the sizes of the texts.
    panels = figure.subplots(len(rows), columns, sharex="col", sharey="row", squeeze=False, height_ratios=rows)
    gaps = {"wspace": _GAP * columns / (width - _LEFT), "hspace": _GAP * len(rows) / (height - _BOTTOM)}
    figure.subplots_adjust(left=_LEFT / width, bottom=_BOTTOM / height, **gaps)
    for panel in panels.flat:
        # Left to place itself, a label measures every tick.
        panel.xaxis.set_label_coords(0.5, 0, offset_copy(panel.transAxes, figure, y=-_TICKS))
    for panel in panels[:, 1:].flat:
        panel.yaxis.set_label_coords(0, 0.5)
    return figure, panels


_kept = functools.lru_cache(maxsize=12)(_build)
