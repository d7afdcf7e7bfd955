"""Prefect's server as a child process, on loopback, with its database in the home."""

import os
import socket

from filelock import FileLock

from fedloom.core.environment import home, make_folder
from fedloom.runtime.garbage import gc_paused
from fedloom.runtime.processes import ChildProcess, Ready

_SETTINGS = {
    # By default the server stores some 20 task states a second.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_UI_API_URL": "/api",
}


def prefect_home() -> dict[str, str]:
    """The environment variable that puts Prefect's files in our home."""
    make_folder(home())  # Prefect makes its own folder, but not those above it.
    return {"PREFECT_HOME": str(home() / "prefect")}


def prefect_server(port: int = 0, with_ui: bool = False) -> ChildProcess:
    """Start the server, which reports its API's address. `with_ui` also starts the service that fires schedules."""
    return ChildProcess("Prefect", f"{__name__}:_serve", port, with_ui, env=_SETTINGS | prefect_home())


def _serve(ready: Ready, port: int, with_ui: bool) -> None:
    # SQLite's journal makes it safe to kill this process at any moment.
    listener = socket.create_server(("127.0.0.1", port))
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    # By default any web page that the user visits could call the API.
    os.environ["PREFECT_SERVER_CORS_ALLOWED_ORIGINS"] = origin
    with gc_paused():
        import uvicorn
        from prefect.server.api.server import create_app

        from fedloom.runtime.prefect.write_races import retrying

        app = retrying(create_app(ephemeral=not with_ui))

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            # Two servers that start at once on a new database race in its migrations.
            with FileLock(home() / "prefect.lock"):
                await super().startup(sockets)
            if self.started:
                ready(f"{origin}/api")

    Server(uvicorn.Config(app, log_level="warning")).run([listener])
