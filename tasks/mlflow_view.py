"""A saved view for MLflow's comparison page, which otherwise opens on a chart of each metric, alphabetically."""

import json

KEY = "fedloom"
TAG = f"mlflow.sharedViewState.{KEY}"
PATH = f"runs?compareRunsMode=CHART&workflowType=machine_learning&viewStateShareKey={KEY}"

_AXES = ("sim_time_s", "round", "bytes_up", "client_epochs")


def view(metric: str) -> str:
    """The value of an experiment's TAG: `metric` against each axis, for all runs."""
    charts = [
        {
            "uuid": f"{KEY}-{axis}",
            "metricSectionId": KEY,
            "type": "LINE",
            "metricKey": metric,
            "xAxisKey": "metric",
            "selectedXAxisMetricKey": axis,
            "useGlobalXaxisKey": False,
            "displayPoints": False,
            "lineSmoothness": 0,
            "runsCountToCompare": 100,
        }
        for axis in _AXES
    ]
    section = {"uuid": KEY, "name": "Comparison", "display": True, "isReordered": True, "columns": 2}
    return json.dumps(
        {
            "compareRunCharts": charts,
            "compareRunSections": [section],
            "isAccordionReordered": True,
            "runsHiddenMode": "SHOW_ALL",
        }
    )
