"""Logging MLflow's client in to the server of a running `fedloom up`."""

from urllib.parse import urlsplit

from mlflow.tracking import _get_store
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import MlflowHostCreds

from fedloom.runtime.addresses import without_login
from fedloom.runtime.keys import with_key


def use_key_of_up(uri: str) -> None:
    """Have requests to this server carry its key, whenever it is the one of a running `fedloom up`.

    Not through MLflow's variables, from which the user's own calls would send the key to any other server.
    """

    def credentials() -> object:
        address = with_key(uri)
        if address == uri:
            return get_default_host_creds(uri)
        parts = urlsplit(address)
        return MlflowHostCreds(without_login(address), parts.username, parts.password)

    _get_store(uri).get_host_creds = credentials
