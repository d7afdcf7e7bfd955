"""The plot of how the personal models' scores are spread over the clients."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fedloom.report.plots.panels import new_panels
from fedloom.report.plots.style import COLOURS, GREY, label_axes
from fedloom.report.units import unit_of


def client_spread(clients: pd.DataFrame) -> Figure | None:
    """Plot the clients' scores from lowest to highest, beside the global model's accuracy on the same clients."""
    column = next((name for name in clients if name.startswith("personal_")), None)
    if not column:
        return None
    figure, [[axes]] = new_panels("client spread", 6, 3.6)
    lines = {column: ("Personal model", COLOURS[0])}
    # Under Local and Decentralized, the column accuracy is the personal model's too.
    if (
        column == "personal_accuracy"
        and "accuracy" in clients
        and not np.allclose(clients["accuracy"], clients[column], equal_nan=True)
    ):
        lines["accuracy"] = ("Global model", GREY)
    for name, (label, colour) in lines.items():
        scores = np.sort(clients[name].dropna())
        axes.stairs(scores, np.linspace(0, 100, len(scores) + 1), baseline=None, color=colour, label=label, linewidth=2)
    metric = column.removeprefix("personal_")
    label_axes(axes, "Clients, from lowest to highest (%)", unit_of(metric, []).name)
    axes.legend(frameon=False)
    return figure
