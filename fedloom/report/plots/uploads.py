"""The plots of a run's uploads: the timeline of the clients' tasks, and the histogram of staleness."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fedloom.core.numeric import Array
from fedloom.report.plots import style
from fedloom.report.plots.panels import make_room, new_panels

_COLOURS = {"applied": style.BLUE, "discarded": style.GREY, "dropped": style.ORANGE, "rejected": style.RED}
_MOST_CLIENTS = 100
_MOST_TASKS = 3000
_MOST_OUTLINED_PER_CLIENT = 80
_TIME_BINS = 600
_FEWEST_BARS = 5
_MOST_BARS = 60


def timeline(uploads: pd.DataFrame) -> Figure | None:
    """Plot a bar for each task, from when it was sent to its upload, above the number of busy clients."""
    if uploads.empty:
        return None
    title, seconds = style.time_unit(uploads["time_s"].max())
    tasks = uploads.assign(start=uploads["sent_time_s"] / seconds, end=uploads["time_s"] / seconds)
    clients = np.unique(tasks["client"])
    shown = clients[style.evenly_spaced(len(clients), _MOST_CLIENTS)]

    height = float(np.clip(np.ceil(len(shown) / 4), 1.2, 4.5))  # In steps, so that figures can be reused.
    figure, [[by_client], [load]] = new_panels("timeline", 9, height + 2.2, rows=(height, 1.1))
    _draw_tasks(by_client, tasks[tasks["client"].isin(shown)], shown)
    _draw_load(load, tasks)
    sample = f"{len(shown)} of the {len(clients):,} clients that took part" if len(shown) < len(clients) else ""
    style.label_axes(by_client, "", "Client", sample)
    style.label_axes(load, title, "At work")
    load.set_xlim(0, tasks["end"].max())

    counts = tasks["outcome"].value_counts()
    keys = [
        Patch(color=colour, label=f"{name} ({counts[name]:,})") for name, colour in _COLOURS.items() if name in counts
    ]
    legend = figure.legend(handles=keys, loc="upper center", ncols=len(keys), frameon=False, fontsize=9)
    make_room(figure, legend, "top")
    return figure


def _draw_tasks(panel: Axes, tasks: pd.DataFrame, clients: Array) -> None:
    rows = np.searchsorted(clients, tasks["client"])
    outcomes = pd.Categorical(tasks["outcome"], list(_COLOURS)).codes
    start = tasks["start"].to_numpy()
    end = tasks["end"].to_numpy()
    colours = to_rgba_array(list(_COLOURS.values()))
    if len(tasks) <= _MOST_TASKS and np.bincount(rows).max() <= _MOST_OUTLINED_PER_CLIENT:
        # A gap at its end separates a task from the next, and the outline keeps a very short one in sight.
        end = np.maximum(start, end - end.max() / 400)
        corners = np.array([(start, rows - 0.35), (end, rows - 0.35), (end, rows + 0.35), (start, rows + 0.35)])
        panel.add_collection(PolyCollection(list(corners.transpose(2, 0, 1)), color=colours[outcomes], linewidth=0.4))
    else:
        # Too many to tell apart: each pixel blends the outcomes by the time that they took up in it.
        edges = np.linspace(0, end.max(), _TIME_BINS + 1)
        busy = np.zeros((len(clients), _TIME_BINS, len(colours)))
        for (row, outcome), chosen in tasks.groupby([rows, outcomes]).indices.items():
            busy[row, :, outcome] = _mean_busy(start[chosen], end[chosen], edges)
        total = busy.sum(2, keepdims=True)
        pixels = busy @ colours / np.maximum(total, 1e-12)
        pixels[..., 3:] = np.sqrt(total)
        extent = (0, end.max(), len(clients) - 0.5, -0.5)
        panel.imshow(pixels.clip(0, 1), aspect="auto", interpolation="nearest", extent=extent)
    ticks = np.arange(0, len(clients), math.ceil(len(clients) / 12))
    panel.set_yticks(ticks, [f"{client:,}" for client in clients[ticks]])
    panel.set_ylim(len(clients) - 0.5, -0.5)


def _draw_load(panel: Axes, tasks: pd.DataFrame) -> None:
    edges = np.linspace(0, tasks["end"].max(), _TIME_BINS + 1)
    below = np.zeros(_TIME_BINS)
    for outcome, colour in _COLOURS.items():
        chosen = tasks[tasks["outcome"] == outcome]
        above = below + _mean_busy(chosen["start"].to_numpy(), chosen["end"].to_numpy(), edges)
        panel.fill_between((edges[:-1] + edges[1:]) / 2, below, above, step="mid", color=colour, linewidth=0)
        below = above
    panel.set_ylim(bottom=0)
    style.integer_ticks(panel.yaxis, most=3)


def _mean_busy(start: Array, end: Array, edges: Array) -> Array:
    """The mean number of tasks that were running between each two edges."""

    def time_since(moments: Array) -> Array:
        moments = np.sort(moments)
        before = np.searchsorted(moments, edges)
        return np.asarray(before * edges - np.concatenate([[0], moments.cumsum()])[before])

    return np.asarray(np.diff(time_since(start) - time_since(end)).clip(0) / np.diff(edges))


def staleness_histogram(uploads: pd.DataFrame) -> Figure | None:
    """Plot the staleness of the applied uploads, with that of the discarded ones stacked on top."""
    arrived = uploads[uploads["outcome"].isin(["applied", "discarded"])]
    if arrived.empty:
        return None
    staleness = arrived["staleness"].to_numpy()
    applied = (arrived["outcome"] == "applied").to_numpy()
    width = int(staleness.max()) // _MOST_BARS + 1
    bars = max(int(staleness.max()) // width + 1, _FEWEST_BARS)
    centres = np.arange(bars) * width + (width - 1) / 2

    figure, [[panel]] = new_panels("staleness", 6.5, 3.6)
    below = np.zeros(bars)
    for label, colour, chosen in (("applied", style.BLUE, applied), ("discarded", style.GREY, ~applied)):
        if chosen.any():
            counts = np.bincount(staleness[chosen] // width, minlength=bars)
            panel.bar(centres, counts, 0.85 * width, below, color=colour, label=label)
            below = below + counts
    if not applied.all():
        panel.legend(frameon=False)
    used = staleness[applied]
    title = f"{len(used):,} applied: mean staleness {used.mean():,.2f}, highest {used.max():,}" if len(used) else ""
    style.label_axes(panel, "Staleness (rounds)", "Uploads", title)
    style.integer_ticks(panel.xaxis)
    style.integer_ticks(panel.yaxis)
    return figure
