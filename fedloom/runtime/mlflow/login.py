"""Logging MLflow's client in to the server of a running `fedloom up`."""

import os
from urllib.parse import urlsplit

from mlflow.tracking import _get_store
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import MlflowHostCreds

from fedloom.core.errors import RunError
from fedloom.runtime.addresses import MLFLOW, without_login
from fedloom.runtime.keys import is_of_up, with_key


def use_key_of_up(uri: str) -> None:
    """Have requests to this server carry its key, whenever it is the one of a running `fedloom up`.

    Not through MLflow's variables, from which the user's own calls would send the key to any other server.
    """

    has_been_ups = is_of_up(uri)

    def credentials() -> object:
        nonlocal has_been_ups
        address = with_key(uri)
        if address != uri:
            has_been_ups = True
            parts = urlsplit(address)
            return MlflowHostCreds(without_login(address), parts.username, parts.password)
        # Anybody may have taken its port since.
        if has_been_ups and os.environ.get(MLFLOW) != uri:
            raise RunError(
                "`fedloom up` has stopped, and its MLflow with it. Run the command again, or resume the run."
            )
        return get_default_host_creds(uri)

    _get_store(uri).get_host_creds = credentials
