"""The addresses of MLflow's pages."""

from fedloom.tasks.addresses import without_login

MLFLOW_PORT = 5000
COMPARISON = "runs?compareRunsMode=CHART"


def has_pages(tracking_uri: str) -> bool:
    return tracking_uri.startswith("http")


def mlflow_page(tracking_uri: str, experiment_id: str, path: str) -> str:
    """Of a database without a server, where `fedloom up` will show it."""
    server = without_login(tracking_uri) if has_pages(tracking_uri) else f"http://127.0.0.1:{MLFLOW_PORT}"
    return f"{server.rstrip('/')}/#/experiments/{experiment_id}/{path}"
