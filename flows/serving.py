"""Starting and stopping the process that serves the deployments. This side does not import torch."""

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fedloom.errors import InputError
from fedloom.options.sweep import Sweep, load_sweep
from fedloom.sweep.plan import plan_of
from fedloom.tasks.embedded_prefect import prefect_home
from fedloom.tasks.tether import Tethered, when_released

_FAREWELL_S = 40


def deployment_name(sweep: str) -> str:
    """Without the characters that Prefect refuses."""
    return re.sub(r"[/%&<>]|\.(?=py$)", "-", sweep)


def check_files(files: list[Path]) -> dict[str, Sweep]:
    """Each file's sweep, by the name of its deployment."""
    sweeps: dict[str, Sweep] = {}
    for file in files:
        try:
            sweep = load_sweep(file)
            plan_of(sweep).preflight()
            if sweep.schedule:
                check_cron(sweep.schedule.cron)
            if (name := deployment_name(sweep.name)) in ("experiment", "sweep", *sweeps):
                raise InputError(f"another deployment is named '{name}'. Give this sweep another `name:`.")
        except InputError as error:
            raise InputError(str(error) if str(file) in str(error) else f"{file}: {error}") from None
        sweeps[name] = sweep
    return sweeps


def check_cron(cron: str) -> None:
    os.environ.setdefault("PREFECT_HOME", prefect_home()["PREFECT_HOME"])
    from prefect.schedules import Cron

    try:
        Cron(cron)
    except ValueError:
        raise InputError(
            f"schedule.cron: '{cron}' is not minute, hour, day, month and weekday. Daily at 02:00 is '0 2 * * *'."
        ) from None


@dataclass(frozen=True)
class Serving:
    child: Tethered
    announcement: IO[str]

    def deployments(self) -> dict[str, str]:
        """Each one's id by its name, once they are served."""
        while not (line := self.announcement.readline()):
            self.child.check()
        return dict(json.loads(line))


@contextlib.contextmanager
def serving(files: list[Path], env: Mapping[str, str], owns_server: bool) -> Iterator[Serving]:
    """Returns at once. On leaving, runs in progress are cancelled, and the schedules paused."""
    ours, theirs = os.pipe()
    child = Tethered("Deployments", __name__, theirs, int(owns_server), *files, env=env, fds=[theirs])
    os.close(theirs)
    with child, os.fdopen(ours) as announcement:
        try:
            yield Serving(child, announcement)
        finally:
            child.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(_FAREWELL_S)


if __name__ == "__main__":
    when_released()
    from fedloom.flows.deployments import serve

    serve(int(sys.argv[1]), sys.argv[2] == "1", [Path(file) for file in sys.argv[3:]])
