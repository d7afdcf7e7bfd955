"""MLflow's server as a child process, for this user only, with its database in the home."""

import os
import socket

from fedloom.core.environment import home
from fedloom.runtime.addresses import home_database
from fedloom.runtime.processes import ChildProcess, Ready


def mlflow_server(port: int) -> ChildProcess:
    """Start the server, which reports its address, with its key."""
    # Its jobs are for GenAI, and would need processes of their own.
    return ChildProcess("MLflow", f"{__name__}:_serve", port, env={"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})


def _serve(ready: Ready, port: int) -> None:
    from fedloom.runtime.mlflow.client import open_tracking
    from fedloom.runtime.mlflow.database import taking_turns
    from fedloom.runtime.web_server import serve_guarded

    listener = socket.create_server(("127.0.0.1", port))
    open_tracking(home_database())
    # `mlflow server` has no place for a guard, so we serve its app, with the settings that the command would give it.
    from mlflow.server import constants

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = home_database()
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = home_database()
    # Artifacts are not passed through the server, so they can still be read and added to when it is down.
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = str(home() / "artifacts")
    from mlflow.server.fastapi_app import app

    serve_guarded(taking_turns(app, home_database()), listener, ready)
