"""A run's provenance as MLflow tags: versions, commits, data and the flow run."""

import contextlib
import functools
import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from mlflow.entities import Run as MlflowRun
from prefect.runtime import flow_run

import fedloom
from fedloom.engine.run import Run
from fedloom.runtime.addresses import without_login
from fedloom.runtime.runtime import Runtime

ARITHMETIC_TAG = "version.arithmetic"
READS_TAG = "mlflow.fedloom.reads"  # the UI hides tags that start so
"""The number of files that the run's code has read. Runs of formats 1 and 2 kept no record of them."""

_LIBRARIES = ["torch", "numpy", "prefect", "distributed", "mlflow"]


def provenance(run: Run, runtime: Runtime) -> dict[str, str]:
    """The tags that say where a run comes from, and with what it runs."""
    tags = {
        "fedloom.status": "running",
        "fedloom.trainer": run.trainer,
        "fedloom.device": runtime.device,
        "fedloom.store": runtime.store.url,
        "data.sha256": run.shards.digest,
    }
    if run.head:
        tags["fedloom.head"] = run.head
    return tags | _software() | flow_run_tags()


def arithmetic_of(run: MlflowRun) -> int:
    """The version of the arithmetic that a run began with."""
    if ARITHMETIC_TAG in run.data.tags:
        return int(run.data.tags[ARITHMETIC_TAG])
    # A resume rewrites the tag version.fedloom, but not the params, and 0.1 lacked this one.
    return 2 if "client.type" in run.data.params else 1


def flow_run_tags() -> dict[str, str]:
    """The tags that lead to the current flow run."""
    tags = {"prefect.flow_run_id": str(flow_run.id)} if flow_run.id else {}
    page = without_login(flow_run.ui_url or "")
    if page:
        tags |= {"prefect.url": page, "mlflow.note.content": f"[This run in Prefect]({page})"}
    return tags


@functools.cache
def _software() -> dict[str, str]:
    tags = {
        "version.fedloom": fedloom.__version__,
        "version.python": platform.python_version(),
        **{f"version.{name}": metadata.version(name) for name in _LIBRARIES},
        "fedloom.commit": _own_commit(),
        "mlflow.source.git.commit": _commit(Path.cwd()),
    }
    return {name: value for name, value in tags.items() if value}


def _own_commit() -> str | None:
    checkout = Path(fedloom.__file__).parent.parent
    if (checkout / ".git").exists():
        return _commit(checkout)
    with contextlib.suppress(metadata.PackageNotFoundError):
        origin = json.loads(metadata.distribution("fedloom").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")  # type: ignore[no-any-return]
    return None


def _commit(folder: Path) -> str | None:
    with contextlib.suppress(OSError):
        return subprocess.run(
            ["git", "rev-parse", "--verify", "-q", "HEAD"], cwd=folder, capture_output=True, text=True
        ).stdout.strip()
    return None
