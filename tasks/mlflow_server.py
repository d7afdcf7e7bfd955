"""MLflow's server on the home's database, on loopback."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import httpx

from fedloom.home import home
from fedloom.tasks.tether import Tethered, when_released


@dataclass(frozen=True)
class MlflowServer:
    url: str
    child: Tethered

    def wait_until_ready(self) -> None:
        while True:
            self.child.check()
            with contextlib.suppress(httpx.HTTPError):
                httpx.get(f"{self.url}/health", timeout=5, trust_env=False).raise_for_status()
                return
            time.sleep(0.2)


@contextlib.contextmanager
def mlflow_server(port: int) -> Iterator[MlflowServer]:
    """Returns at once."""
    # With its default workers and jobs it takes 16 processes and 2.6 GB.
    with Tethered("MLflow", __name__, port, env={"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}) as child:
        yield MlflowServer(f"http://127.0.0.1:{port}", child)


def _serve(port: str) -> None:
    when_released()
    from mlflow.cli import server

    from fedloom.tasks.tracking import open_tracking

    open_tracking(database := f"sqlite:///{home() / 'mlflow.db'}")
    # Artifacts are not passed through the server, so they can still be read and added to when it is down.
    stores = ["--backend-store-uri", database, "--default-artifact-root", str(home() / "artifacts")]
    server([*stores, "--no-serve-artifacts", "--host", "127.0.0.1", "--port", port, "--workers", "1"])


if __name__ == "__main__":
    _serve(sys.argv[1])
