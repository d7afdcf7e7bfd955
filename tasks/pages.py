"""The addresses of MLflow's pages."""

import os

from fedloom.tasks.addresses import without_login

MLFLOW_PORT = 5000


def has_pages(tracking_uri: str) -> bool:
    return tracking_uri.startswith("http")


def mlflow_page(tracking_uri: str, experiment_id: str, path: str) -> str:
    """Of a database without a server, where `fedloom up` will show it."""
    server = tracking_uri if has_pages(tracking_uri) else f"http://127.0.0.1:{MLFLOW_PORT}"
    # Among containers, a browser reaches the server by another name than we do.
    server = without_login(os.environ.get("FEDLOOM_MLFLOW_UI_URL") or server)
    return f"{server.rstrip('/')}/#/experiments/{experiment_id}/{path}"
