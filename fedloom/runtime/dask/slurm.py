"""A Dask cluster of SLURM jobs that serves only its owner. Its scheduler is a child process."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Scheduler, SchedulerPlugin, Security

from fedloom.core.errors import InputError
from fedloom.runtime.addresses import DASK
from fedloom.runtime.dask.executor import SETTINGS
from fedloom.runtime.dask.local_cluster import WORKER_ENVIRONMENT
from fedloom.runtime.dask.nodes import SchedulerWithoutHttp, WorkerWithoutHttp
from fedloom.runtime.dask.shared_scheduler import dask_setup
from fedloom.runtime.processes import ChildProcess, Ready

log = logging.getLogger(__name__)

_CANCELLING_S = 60
_OURS = ("nanny", "processes", "protocol", "scheduler_cls", "security", "worker_command")


@contextlib.contextmanager
def slurm_cluster(jobs: int, cores: int, memory: str, **options: Any) -> Iterator[None]:
    """Keep SLURM jobs going, each with a worker per core. The block's runs and commands train on them.

    A job that ends is replaced, and all are cancelled when the block ends.

    Args:
        jobs: The number of jobs.
        cores: The number of cores of one job.
        memory: The memory of one job, such as "64GB".
        **options: Further options of `dask_jobqueue.SLURMCluster`, such as `walltime`, `queue` and `account`.
    """
    if jobs < 1 or cores < 1:
        raise InputError(f"A SLURM cluster needs at least one job and one core, not {jobs} and {cores}.")
    for name in _OURS:
        if name in options:
            raise InputError(f"slurm_cluster sets '{name}' itself. Leave it out.")
    # The jobs read the key from this folder. Unlike FEDLOOM_HOME, the account's home is on every node.
    shared = options.pop("shared_temp_directory", Path.home())
    with tempfile.TemporaryDirectory(prefix=".fedloom-slurm-", dir=Path(shared).expanduser()) as folder:
        certificate = _new_certificate(Path(folder).absolute())
        given = {"cores": cores, "memory": memory}
        given |= {name: os.fspath(value) if isinstance(value, Path) else value for name, value in options.items()}
        with ChildProcess("SLURM", f"{__name__}:_serve", jobs, certificate, given) as scheduler:
            try:
                started = scheduler.wait_until_ready()
                if "error" in started:
                    raise InputError(f"Cannot start the SLURM jobs: {started['error']}")
                with _in_use(started["address"], certificate):
                    yield
            finally:
                scheduler.process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    scheduler.process.wait(_CANCELLING_S)


def _new_certificate(folder: Path) -> str:
    """Write a certificate and its key to one file, and return its path. Only who can read it is let in."""
    temporary = Security.temporary().get_tls_config_for_role("worker")
    file = folder / "dask.pem"
    file.touch(0o600)
    file.write_text(temporary["cert"] + temporary["key"])
    return str(file)


@contextlib.contextmanager
def _in_use(address: str, certificate: str) -> Iterator[None]:
    """Point this process, and those that it starts, at the scheduler."""
    settings = {f"distributed.comm.tls.{name}": certificate for name in ("ca-file", "client.cert", "client.key")}
    variables = {DASK: address, **_as_variables(settings)}
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        with dask.config.set(settings):
            yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _as_variables(settings: Mapping[str, object]) -> dict[str, str]:
    """Dask's settings as the environment variables from which it reads them."""
    return {"DASK_" + name.upper().replace(".", "__").replace("-", "_"): str(value) for name, value in settings.items()}


def _serve(ready: Ready, jobs: int, certificate: str, options: dict[str, Any]) -> None:
    dask.config.set(SETTINGS)
    asyncio.run(_keep_jobs_going(ready, jobs, certificate, options))


async def _keep_jobs_going(ready: Ready, jobs: int, certificate: str, options: dict[str, Any]) -> None:
    ending = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, ending.set)
    async with contextlib.AsyncExitStack() as stack:
        try:
            cluster = await stack.enter_async_context(_cluster(certificate, options))
            dask_setup(cluster.scheduler)
            replacer = _Replacer(cluster, jobs)
            cluster.scheduler.add_plugin(replacer)
            cluster.scale(jobs=jobs)
            await cluster
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            log.exception("The cluster did not start.")
            ready({"error": _what_went_wrong(error)})
            await ending.wait()
            return
        ready({"address": cluster.scheduler_address})
        stack.callback(asyncio.create_task(replacer.watch()).cancel)
        await ending.wait()


def _cluster(certificate: str, options: dict[str, Any]) -> Any:
    from dask_jobqueue.slurm import SLURMCluster

    def with_ours(name: str, ours: list[str]) -> list[str]:
        theirs = options.get(name) or dask.config.get(f"jobqueue.slurm.{name}") or []
        return [*ours, *theirs]

    exports = [f"export {name}={value}" for name, value in (WORKER_ENVIRONMENT | _as_variables(SETTINGS)).items()]
    worker_class = f"{WorkerWithoutHttp.__module__}.{WorkerWithoutHttp.__name__}"
    # With a limit, a worker would pause at 80% of its share of the job's memory, and hold its tasks for ever.
    flags = ["--worker-class", worker_class, "--no-dashboard", "--memory-limit", "0"]
    scheduler_options = options.get("scheduler_options") or dask.config.get("jobqueue.slurm.scheduler-options") or {}
    files = {
        f"tls_{role}_{part}": certificate for role in ("client", "scheduler", "worker") for part in ("cert", "key")
    }
    ours = {
        "processes": options["cores"],
        "security": Security(require_encryption=True, tls_ca_file=certificate, **files),
        "scheduler_cls": SchedulerWithoutHttp,
        "scheduler_options": {"port": 0, **scheduler_options, "dashboard": False},
        "job_script_prologue": with_ours("job_script_prologue", exports),
        "worker_extra_args": with_ours("worker_extra_args", flags),
    }
    return SLURMCluster(asynchronous=True, **(options | ours))


def _what_went_wrong(error: Exception) -> str:
    """The error in one line. Of a command that failed, that is what it printed."""
    if isinstance(error, FileNotFoundError) and error.filename == "sbatch":
        return "there is no `sbatch` on this machine's PATH."
    return " ".join(str(error).rpartition("stderr:\n")[2].split())


class _Replacer(SchedulerPlugin):
    """Submits a new job for each whose workers have all gone. Dask does so only for a job of one worker."""

    def __init__(self, cluster: Any, jobs: int) -> None:
        self._cluster = cluster
        self._jobs = jobs
        self._started: set[str] = set()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._started.add(self._job_of(scheduler.workers[worker].name))

    async def watch(self) -> None:
        interval_s = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        while True:
            # We look twice, since a worker that has crashed is started again inside its job.
            idle = self._without_workers()
            await asyncio.sleep(interval_s)
            try:
                await self._replace(idle & self._without_workers())
            except (OSError, RuntimeError):
                log.exception("A job was not submitted, and will be tried again.")

    async def _replace(self, ended: set[str]) -> None:
        self._started -= ended
        await self._cluster.scale_down(ended)
        self._cluster.scale(jobs=self._jobs)
        await self._cluster

    def _without_workers(self) -> set[str]:
        return self._started - {self._job_of(worker.name) for worker in self._cluster.scheduler.workers.values()}

    def _job_of(self, worker: object) -> str:
        """A worker has the name of its job, and a number if the job has several."""
        name = str(worker)
        return name if name in self._cluster.worker_spec else name.rpartition("-")[0]
