"""The servers' addresses: those that the environment names, else a running `fedloom up`'s, and free ports."""

import contextlib
import os
import re
import socket
from pathlib import Path
from urllib import request
from urllib.parse import unquote, urlsplit

import psutil

from fedloom.core.environment import home
from fedloom.core.errors import InputError
from fedloom.runtime.up_file import given_to_up, started_by_up

PREFECT = "PREFECT_API_URL"
MLFLOW = "MLFLOW_TRACKING_URI"
DASK = "DASK_SCHEDULER_ADDRESS"
UNIX = "unix://"
_DEFAULT_PORTS = {"http": 80, "https": 443, "tcp": 8786, "tls": 8786}


def address(variable: str) -> str | None:
    """A running server's address, or None if we must start our own. It is an error if a given one does not answer.

    The address of a server that `fedloom up` has started comes without its key, so it may be shown and recorded.
    """
    given = os.environ.get(variable)
    if given:
        is_folder = variable == MLFLOW and "://" not in given  # MLflow will say what is wrong with it.
        if not is_folder and not answers(given):
            raise InputError(f"{variable} is {without_login(given)}, where nothing answers. Start it, or unset it.")
        return given
    started = started_by_up(variable)
    served = without_login(started) if started else given_to_up(variable)
    return served if served and answers(served) else None


def home_database() -> str:
    """The address of MLflow's database in the home."""
    return f"sqlite:///{home() / 'mlflow.db'}"


def tracking_uri() -> str:
    """The address of MLflow: a running server's, or else that of the home's database."""
    return address(MLFLOW) or home_database()


def answers(url: str) -> bool:
    """Whether a server takes connections. One behind a proxy, or of a kind that we do not know, is assumed to."""
    if url.startswith(UNIX):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(socket_file(url))) == 0
    parts = urlsplit(url if "://" in url else f"tcp://{url}")
    is_behind_proxy = parts.scheme in request.getproxies() and not request.proxy_bypass(parts.hostname or "")
    if parts.scheme not in _DEFAULT_PORTS or is_behind_proxy:
        return True
    try:
        socket.create_connection((parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]), timeout=10).close()
    except (OSError, ValueError):
        return False
    return True


def socket_file(address: str) -> Path:
    """The file of the socket at `unix://FOLDER:NUMBER`."""
    folder, _, number = address.removeprefix(UNIX).rpartition(":")
    return Path(unquote(folder), number)


def without_login(url: str) -> str:
    """An address without its user and its password."""
    # Not urlsplit, which would stop at a / or a # that a password holds unescaped.
    return re.sub(r"://(?!/).*@", "://", url)


def reserve(port: int, flag: str) -> int:
    """Hold a loopback port, or any free one for 0, for a minute, in which only a server that names it can have it."""
    try:
        probe = socket.create_server(("127.0.0.1", port))
    except PermissionError:
        raise InputError(f"Port {port} needs special rights. Choose another with {flag}.") from None
    except OSError:
        raise InputError(f"Port {port} is taken{_holder(port)}. Free it, or choose another with {flag}.") from None
    with probe, socket.create_connection(probe.getsockname()):
        # Hanging up first leaves the port in TIME_WAIT, so a process that asks for any port is not given it.
        probe.accept()[0].close()
        return int(probe.getsockname()[1])


def _holder(port: int) -> str:
    with contextlib.suppress(psutil.Error):
        for each in psutil.net_connections("tcp"):
            if each.pid and each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port:
                return f" by {psutil.Process(each.pid).name()} (process {each.pid})"
    return ""
