"""Where an experiment's artifacts go, which must be a place that all who use its database can reach."""

import os
from pathlib import Path

from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from fedloom.core.environment import home, make_folder
from fedloom.core.errors import InputError
from fedloom.runtime.addresses import without_login

_ROOT = "MLFLOW_DEFAULT_ARTIFACT_ROOT"
_DATABASE_SERVERS = ("postgresql", "mysql", "mssql")


def artifact_root(uri: str) -> str | None:
    """The place for a new experiment's artifacts. None leaves it to MLflow's server, which has its own."""
    if uri.startswith("sqlite:"):
        return str(Path(uri.removeprefix("sqlite:///")).absolute().with_name("artifacts"))
    if not uri.startswith(_DATABASE_SERVERS):
        return None
    root = os.environ.get(_ROOT)
    if not root:
        raise InputError(
            f"MLflow at {without_login(uri)} is a database, which holds no weights or tables. "
            f"Set {_ROOT} to a folder or an s3:// address that all who use the database can reach."
        )
    folder = _folder(root)
    if folder:
        make_folder(folder)
    return str(folder or root)


def require_reachable(uri: str, experiment: str, location: str) -> None:
    """Refuse an experiment of a shared MLflow whose artifacts lie in a folder of only one machine's."""
    folder = _folder(location)
    if not folder or uri.startswith("sqlite:"):
        return
    problem = f"MLflow at {without_login(uri)} keeps the artifacts of '{experiment}' in {folder}"
    # MLflow's server names a folder for each experiment under its root, and leaves it to us to make it.
    if not (folder.parent if uri.startswith("http") else folder).is_dir():
        raise InputError(
            f"{problem}, which this machine lacks. If all machines share that path, make the folder. If not, give the "
            f"run another name, and set {_ROOT} to a shared place, or let MLflow's server serve the artifacts."
        )
    is_chosen = folder == _folder(os.environ.get(_ROOT) or "")
    if uri.startswith(_DATABASE_SERVERS) and folder.is_relative_to(home()) and not is_chosen:
        raise InputError(
            f"{problem}, in this machine's home. If all who use the database can reach that folder, set {_ROOT} to it. "
            "If not, set it to a place that they can, and give the run another name."
        )


def _folder(location: str) -> Path | None:
    """The folder that a location names. None for an address, such as one on S3."""
    if not location or not is_local_uri(location, is_tracking_or_registry_uri=False):
        return None
    return Path(local_file_uri_to_path(location)).expanduser().absolute()
