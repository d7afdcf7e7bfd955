"""Logging many metrics at once, straight into MLflow's SQLite database.

MLflow's own client makes an object of each point, which for a small model takes as long as the round that it describes.
"""

import contextlib
import logging
import sqlite3
import sys
from collections.abc import Sequence
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric
from sqlalchemy import make_url

log = logging.getLogger(__name__)

_FEWEST_IN_BULK = 50
_LARGEST = sys.float_info.max  # MLflow keeps infinity as this.
_POINT = "(run_uuid, key, step, value, timestamp, is_nan) VALUES (?, ?, ?, ?, ?, 0)"


def log_metrics(client: MlflowClient, run_id: str, metrics: Sequence[Metric]) -> None:
    """Do what `client.log_batch` does, for points that are not NaN and that come after all those that the run has."""
    if len(metrics) >= _FEWEST_IN_BULK and client.tracking_uri.startswith("sqlite:"):
        try:
            if _insert(Path(str(make_url(client.tracking_uri).database)), run_id, metrics):
                return
        except sqlite3.Error as error:
            log.debug("Leaving the metrics to MLflow, which knows its tables and its errors: %r", error)
    client.log_batch(run_id, metrics=metrics)


def _insert(file: Path, run_id: str, metrics: Sequence[Metric]) -> bool:
    """Add all the points or none. Returns False for a run that is missing or deleted."""
    points = [(run_id, m.key, m.step, min(max(m.value, -_LARGEST), _LARGEST), m.timestamp) for m in metrics]
    latest = {point[1]: point for point in points}
    database = sqlite3.connect(f"{file.absolute().as_uri()}?mode=rw", timeout=20, uri=True)
    with contextlib.closing(database), database:
        stage = database.execute("SELECT lifecycle_stage FROM runs WHERE run_uuid = ?", [run_id]).fetchone()
        if stage != ("active",):
            return False
        database.executemany(f"INSERT INTO metrics {_POINT}", points)
        database.executemany(f"REPLACE INTO latest_metrics {_POINT}", latest.values())
    return True
