"""What fedloom reads from environment variables, and what it sets there for its libraries."""

import math
import os
import tempfile
from pathlib import Path

from fedloom.core.errors import InputError, explain_full_disk
from fedloom.core.permissions import make_private

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    # Set it to false to take S3 credentials from an EC2 instance's role.
    "AWS_EC2_METADATA_DISABLED": "true",
}
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
_IN_THE_HOME = (
    "artifacts",
    "cache",
    "dask.pem",
    "logs",
    "mlflow.*",
    "prefect",
    "prefect.*",
    "reports",
    "store",
    "up.*",
)
"""What fedloom keeps in the home. The user may keep other things there, whose modes are theirs to choose."""


def home() -> Path:
    """The folder for fedloom's own files: FEDLOOM_HOME, or else ~/.fedloom."""
    return Path(os.environ.get("FEDLOOM_HOME") or "~/.fedloom").expanduser().absolute()


def writable_home() -> Path:
    """The home, created if need be and closed to other accounts, for a command that writes there."""
    try:
        with explain_full_disk(home()):
            home().mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=home()).close()
            make_private(home(), _IN_THE_HOME)
    except OSError as error:
        raise InputError(f"Cannot write to {home()}: {error.strerror}. Set FEDLOOM_HOME to another folder.") from None
    return home()


def make_folder(folder: Path) -> None:
    """Create a folder and its parents. In the home they are private, and elsewhere they follow the umask."""
    if folder.is_relative_to(home()):
        home().mkdir(0o700, parents=True, exist_ok=True)
        make_private(home(), _IN_THE_HOME)
    folder.mkdir(parents=True, exist_ok=True)


def switch_telemetry_off() -> None:
    """Stop our libraries from calling home, unless the user has chosen otherwise. Call before importing them."""
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)


def amount_from_environment(variable: str, default: float) -> float:
    """The number, at least 0, that an environment variable holds, or `default` if it is not set."""
    given = os.environ.get(variable) or default
    try:
        if 0 <= float(given) < math.inf:
            return float(given)
    except ValueError:
        pass
    raise InputError(f"{variable} is '{given}'. Give a number of at least 0, or unset it.")


def bypass_proxy_for_loopback() -> None:
    """Add this machine's own names to no_proxy, if a proxy is set: a proxy elsewhere cannot reach our servers."""
    is_set = any(os.environ.get(name) for base in _PROXY_VARIABLES for name in (base, base.upper()))
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if is_set and listed != "*":
        hosts = dict.fromkeys([*filter(None, listed.split(",")), "localhost", "127.0.0.1", "::1"])
        os.environ["no_proxy"] = ",".join(hosts)
        os.environ["NO_PROXY"] = ",".join(hosts)
