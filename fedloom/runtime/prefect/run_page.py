"""The artifacts on a flow run's page in Prefect. Failing to show one is logged, and never fails the run.

Each takes the place of its like from an earlier attempt of the flow run, which Prefect would leave beside it.
A picture or a progress bar is left out where recording is off.
"""

import base64
import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from prefect import artifacts, get_client
from prefect.client.schemas.filters import ArtifactFilter
from prefect.context import FlowRunContext
from prefect.runtime import flow_run

from fedloom.runtime.mlflow.pages import has_pages, mlflow_page
from fedloom.runtime.prefect.client import is_recording
from fedloom.runtime.prefect.outages import without_waiting

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.info("The run's page in Prefect was not updated: %r", error)


class ProgressBar:
    """The page's progress artifact, which is created when it is first shown."""

    def __init__(self) -> None:
        self._id: Any = None

    @_logging_errors()
    def show(self, share: float, text: str) -> None:
        # Only the last state is worth waiting for.
        with without_waiting() if share < 1 else contextlib.nullcontext():
            if self._id:
                artifacts.update_progress_artifact(self._id, 100 * share, text)
            elif is_recording():
                _remove("progress")
                self._id = artifacts.create_progress_artifact(100 * share, description=text)


@_logging_errors()
def show_markdown(markdown: str, title: str) -> None:
    _remove_earlier("markdown", title)
    artifacts.create_markdown_artifact(markdown, description=title)


@_logging_errors()
def show_picture(png: bytes, title: str) -> None:
    if not is_recording():
        return
    _remove_earlier("image", title)
    artifacts.create_image_artifact(f"data:image/png;base64,{base64.b64encode(png).decode()}", description=title)


@_logging_errors()
def link_to_mlflow(tracking_uri: str, experiment_id: str, path: str, text: str) -> None:
    page = mlflow_page(tracking_uri, experiment_id, path)
    title = f"[{text} in MLflow]"
    where = "" if has_pages(tracking_uri) else "\n\nStart `fedloom up` first."
    _remove_earlier("markdown", title)  # Prefect stores a link as Markdown.
    artifacts.create_link_artifact(page, text, description=f"{title}({page}){where}")


def _remove_earlier(kind: str, title: str) -> None:
    """Delete what an earlier attempt showed. Only a deployment's flow run can be retried or resumed."""
    context = FlowRunContext.get()
    if context and context.flow_run and context.flow_run.deployment_id:
        _remove(kind, title)


def _remove(kind: str, title: str = "") -> None:
    """Delete the flow run's artifacts of this kind whose descriptions start with `title`."""
    ours = ArtifactFilter(flow_run_id={"any_": [flow_run.id]}, type={"any_": [kind]})
    with get_client(sync_client=True) as client:
        for artifact in client.read_artifacts(artifact_filter=ours):
            if (artifact.description or "").startswith(title):
                client.delete_artifact(artifact.id)
