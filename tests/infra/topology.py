"""The services of infra/compose.yaml as processes on loopback, with its commands, environments and health checks.

Each has a folder of its own for its home, its working folder and /data. MinIO and the system's PostgreSQL stand in
for the two images that are not ours.
"""

import collections
import contextlib
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import httpx
import pytest
from ruamel.yaml import YAML

from fedloom.runtime.mlflow.client import open_tracking
from tests.ports import free_port
from tests.running import wait_for

INFRA = Path(__file__).parents[2] / "infra"
COMPOSE = YAML(typ="safe").load(INFRA / "compose.yaml")
SECRETS = ("MLFLOW_PASSWORD", "POSTGRES_PASSWORD", "PREFECT_PASSWORD", "S3_SECRET_KEY")
START_S = 600

_PORTS = re.compile(r"\b(4200|5000|5432|8080|8333|8786|8787|8790)\b")
_HOSTS = re.compile(rf"\b(?:{'|'.join(COMPOSE['services'])})(?=:\d)|0\.0\.0\.0")
_VARIABLES = re.compile(r"\$\{(\w+):[?-][^}]*\}")


def postgres_folder():
    """Where `initdb` is. Debian keeps it off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


def missing_programs():
    return [name for name, found in {"minio": shutil.which("minio"), "initdb": postgres_folder()}.items() if not found]


class Service:
    def __init__(self, name, folder, command, env, health=None, user=None):
        self.name, self.folder, self.command, self.health, self._user = name, folder, command, health, user
        path = os.pathsep.join([str(Path(sys.executable).parent), str(postgres_folder()), os.environ["PATH"]])
        homes = dict.fromkeys(["HOME", "FEDLOOM_HOME", "TMPDIR"], str(folder))
        self.env = {"PATH": path, "PYTHONPATH": str(INFRA.parent), "AWS_EC2_METADATA_DISABLED": "true", **homes, **env}
        self.log = folder.with_suffix(".log")
        self.process = None
        folder.mkdir(exist_ok=True)

    def start(self, command=None, stdout=None):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command or self.command,
                cwd=self.folder,
                env=self.env,
                user=self._user,
                stdin=subprocess.DEVNULL,
                stdout=stdout or log,
                stderr=log,
                process_group=0,
            )
        return self

    def run(self, command=None):
        assert self.start(command).process.wait(START_S) == 0, self.tail()

    def kill(self, how=signal.SIGKILL):
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, how)
            self.process.wait()

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def wait_until_healthy(self):
        def is_healthy():
            time.sleep(0.2)
            assert self.is_running, self.tail()
            if not self.health[-1].startswith("http"):
                return subprocess.run(self.health, env=self.env, capture_output=True).returncode == 0
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(self.health[-1], trust_env=False).is_success

        wait_for(is_healthy, START_S)

    def tail(self):
        return f"{self.name}:\n{self.log.read_text()[-4000:]}"


class Topology:
    def __init__(self):
        # Not under pytest's folder, which the postgres user may not enter.
        self.folder = Path(tempfile.mkdtemp(prefix="fedloom-topology-"))
        self.folder.chmod(0o755)
        self.secrets = {name: secrets.token_hex(12) for name in SECRETS}
        self.services, self._ports, self._patch = {}, collections.defaultdict(free_port), pytest.MonkeyPatch()

    def __getitem__(self, name):
        return self.services[name]

    def __enter__(self):
        try:
            self._start_postgres()
            self._add_minio().start()
            self.add("keys").run()
            for name in ("mlflow", "prefect", "scheduler"):
                self.add(name).start()
            for name in ("worker-1", "worker-2"):
                self.add(name, like="worker", TEST_PAUSE_S="0.02").start()
            for service in self.services.values():
                if service.health:
                    service.wait_until_healthy()
            self.add("setup").run()
            self._log_in()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._patch.undo()
        _forget_s3_clients()
        for service in reversed(self.services.values()):
            # Killed outright, PostgreSQL would leave its shared memory behind.
            service.kill(signal.SIGQUIT if service.name == "postgres" else signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)

    def add(self, name, like=None, **env):
        """A service of the compose file, not started yet."""
        spec, folder = COMPOSE["services"][like or name], self.folder / name
        if like == "worker":
            self._ports.pop("8790", None)
        command = shlex.split(spec["command"]) if isinstance(spec["command"], str) else spec["command"]
        health = spec.get("healthcheck", {}).get("test", [])[1:]
        command, health = ([self._localized(word, folder) for word in words] for words in (command, health))
        env = {key: self._localized(value, folder) for key, value in spec.get("environment", {}).items()} | env
        self.services[name] = Service(name, folder, command, env, health)
        return self[name]

    def driver(self, name, **env):
        """A machine with the Prefect worker's environment, for a command of one's own."""
        driver = self.add(name, like="prefect-worker", **env)
        # In the address, the login has the most ways to leak.
        login = f"://{driver.env.pop('MLFLOW_TRACKING_USERNAME')}:{driver.env.pop('MLFLOW_TRACKING_PASSWORD')}@"
        driver.env["MLFLOW_TRACKING_URI"] = driver.env["MLFLOW_TRACKING_URI"].replace("://", login)
        return driver

    def _localized(self, text, folder):
        text = _PORTS.sub(lambda port: str(self._ports[port[0]]), _HOSTS.sub("127.0.0.1", text))
        shared = {"/infra": INFRA, "/experiments": INFRA / "experiments", "/keys": self.folder / "keys"}
        for mounted, place in {"/data": folder, **shared}.items():
            if text.startswith(mounted):
                return f"{place}{text.removeprefix(mounted)}"
        return _VARIABLES.sub(lambda variable: self.secrets.get(variable[1], ""), text)

    def mlflow(self):
        return open_tracking(self["setup"].env["MLFLOW_TRACKING_URI"])

    def _log_in(self):
        for name, value in self["setup"].env.items():
            if name.startswith("AWS_") or name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"):
                self._patch.setenv(name, value)
        _forget_s3_clients()

    def _start_postgres(self):
        folder, user = self.folder / "postgres", "postgres" if os.geteuid() == 0 else None
        port, password = self._localized("5432", folder), self.secrets["POSTGRES_PASSWORD"]
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off"]
        command = ["postgres", *(f"--{setting}" for setting in settings)]
        env = {"PGDATA": "data", "PGHOST": "127.0.0.1", "PGPORT": port, "PGUSER": "fedloom", "PGPASSWORD": password}
        health = [self._localized(word, folder) for word in COMPOSE["services"]["postgres"]["healthcheck"]["test"][1:]]
        postgres = self.services["postgres"] = Service("postgres", folder, command, env, health, user)
        (folder / "password").write_text(password)
        if user:
            shutil.chown(folder, user)
        postgres.run(["initdb", "--username=fedloom", "--pwfile=password", "--auth=scram-sha-256", "-NEUTF8"])
        postgres.start().wait_until_healthy()
        self.postgres_client("psql", "--set=ON_ERROR_STOP=1", f"--file={INFRA / 'databases.sql'}", "postgres")

    def postgres_client(self, *command):
        return subprocess.run(command, env=self["postgres"].env, capture_output=True, check=True).stdout

    def _add_minio(self):
        folder = self.folder / "s3"
        address = self._localized("s3:8333", folder)
        env = {"MINIO_ROOT_USER": "fedloom", "MINIO_ROOT_PASSWORD": self.secrets["S3_SECRET_KEY"]}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        command, health = (
            ["minio", "server", "objects", "--address", address],
            [f"http://{address}/minio/health/cluster"],
        )
        self.services["s3"] = Service("s3", folder, command, env, health)
        return self["s3"]


def _forget_s3_clients():
    """Each remembers the server that it was made for."""
    fsspec.get_filesystem_class("s3").clear_instance_cache()
