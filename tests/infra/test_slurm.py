"""The manual's SLURM recipe, with dask-jobqueue itself. Stand-ins for `sbatch` and `scancel` run the jobs here."""

import contextlib
import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from distributed import Security

import fedloom
from fedloom.sweeps.cells import cells_of
from fedloom.sweeps.options import load_sweep
from fedloom.sweeps.plan import plan_of
from tests.infra.faults import STRATEGIES, experiment
from tests.infra.tls import is_greeted
from tests.running import wait_for, write_options

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]
# A job's id is that of its process group. Its temporary folder is too deep for a Unix socket,
# so that every call crosses the network, as it would to another node. The first job dawdles, so that it cannot
# finish a run before it is killed.
SBATCH = """#!/bin/bash
set -m
cd "$SPOOL"
script=$(mktemp script.XXXX) && cp "$1" "$script"
export TMPDIR=$SPOOL/$(printf 'node%.0s' {1..30}) && mkdir -p "$TMPDIR"
[ -e submitted ] || export TEST_PAUSE_S=0.5
bash "$script" > "$script.out" 2>&1 < /dev/null &
echo $! >> submitted
echo "Submitted batch job $!"
"""
SCANCEL = """#!/bin/bash
echo "$1" >> "$SPOOL/cancelled"
kill -KILL -- "-$1"
"""


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.install("sbatch", SBATCH)
        self.install("scancel", SCANCEL)

    def install(self, name, script):
        (self.folder / name).write_text(script)
        (self.folder / name).chmod(0o755)

    def jobs(self, state):
        file = self.folder / state
        return [int(job) for job in file.read_text().split()] if file.exists() else []

    def processes(self):
        jobs = self.jobs("submitted")
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getpgid(process.pid) in jobs and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def workers_that_joined(self):
        return sum(log.read_text().count("Registered to") for log in self.folder.glob("*.out"))


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    for name in ("spool", "account"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("SPOOL", str(tmp_path / "spool"))
    monkeypatch.setenv("PATH", str(tmp_path / "spool"), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path / "account"))
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__INTERFACE", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT", "1s")
    slurm = Slurm(tmp_path / "spool")
    yield slurm
    for process in slurm.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def recipe(**sizes):
    """The manual's script, with other numbers of jobs and cores."""
    section = (ROOT / "docs/cluster.md").read_text().partition("\n## SLURM\n")[2]
    script = re.search(r"```python\n(.*?)```", section, re.S)[1]
    for name, size in sizes.items():
        script, count = re.subn(rf"\b{name}=\d+", f"{name}={size}", script)
        assert count == 1
    return script


def listening(processes):
    connections = (each for process in processes for each in process.net_connections("tcp"))
    return [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]


def assert_closed_to_others(processes, folder):
    """Every port speaks TLS and wants the key, which only the owner can read."""
    (key,) = Path.home().glob(".fedloom-slurm-*/dask.pem")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (key.parent, key)] == [0o700, 0o600]
    strangers = Security.temporary()
    (folder / "stranger.pem").write_text(strangers.tls_client_cert + strangers.tls_client_key)
    addresses = listening(processes)
    assert len(addresses) == 5  # The scheduler, two workers and their nannies.
    for address in addresses:
        assert is_greeted(address, key)
        assert not is_greeted(address, None)
        assert not is_greeted(address, folder / "stranger.pem")


def test_a_sweep_has_the_weights_of_simulate_though_its_job_ends_in_the_middle(slurm, cli, mlflow, tmp_path):
    def runs(condition=""):
        assert driver.poll() in (None, 0), (tmp_path / "output").read_text()
        found = mlflow.get_experiment_by_name("slurm")
        return mlflow.search_runs([found.experiment_id], condition) if found else []

    base = {name: value for name, value in experiment("FedAvg", 0, rounds=40).items() if name not in ("name", "seed")}
    variants = {name: {"strategy": strategy} for name, strategy in STRATEGIES.items()}
    file = write_options(tmp_path, {"name": "slurm", "base": base, "variants": variants}, "stragglers.yaml")
    (tmp_path / "recipe.py").write_text(recipe(jobs=1, cores=2))
    env = os.environ | cli.env | {"PYTHONPATH": str(ROOT)}
    with (tmp_path / "output").open("w") as output:
        driver = subprocess.Popen([sys.executable, "recipe.py"], cwd=tmp_path, env=env, stdout=output, stderr=output)
    try:
        wait_for(lambda: runs("metrics.round > 0") and slurm.workers_that_joined() == 2, 300)
        assert_closed_to_others([*psutil.Process(driver.pid).children(), *slurm.processes()], tmp_path)
        os.killpg(slurm.jobs("submitted")[0], signal.SIGKILL)
        assert runs("attributes.status = 'RUNNING'")
        assert driver.wait(300) == 0, (tmp_path / "output").read_text()
    finally:
        driver.kill()

    cells = cells_of(plan_of(load_sweep(file)).settings, [0])
    expected = {cell.name: fedloom.simulate(cell.experiment).weights_sha256 for cell in cells}
    assert {run.info.run_name: run.data.tags["weights.sha256"] for run in runs() if run.data.params} == expected
    assert len(slurm.jobs("submitted")) == 2
    assert slurm.jobs("cancelled") == slurm.jobs("submitted")
    assert not list(Path.home().glob(".fedloom-slurm-*"))
    wait_for(lambda: not slurm.processes())


def test_a_job_that_slurm_refuses_is_an_error_at_once(slurm):
    slurm.install("sbatch", "#!/bin/sh\necho 'sbatch: error: invalid partition specified: gpus' >&2\nexit 1\n")
    message = r"^Cannot start the SLURM jobs: sbatch: error: invalid partition specified: gpus$"
    with pytest.raises(fedloom.InputError, match=message), fedloom.slurm_cluster(1, 2, "1GB", queue="gpus"):
        pass


def test_a_submission_that_fails_later_is_tried_again_and_the_block_leaves_nothing_behind(slurm):
    before = dict(os.environ)
    with fedloom.slurm_cluster(1, 1, "1GB", job_script_prologue=["echo my modules"]):
        wait_for(slurm.workers_that_joined)
        slurm.install("sbatch", '#!/bin/sh\necho 0 >> "$SPOOL/refused"\nexit 1\n')
        os.killpg(slurm.jobs("submitted")[0], signal.SIGKILL)
        wait_for(lambda: slurm.jobs("refused"))
        slurm.install("sbatch", SBATCH)
        wait_for(lambda: len(slurm.jobs("submitted")) == 2)
    assert dict(os.environ) == before
    assert slurm.jobs("cancelled") == slurm.jobs("submitted")
    assert any("my modules" in log.read_text() for log in slurm.folder.glob("*.out"))


@pytest.mark.parametrize(("options", "message"), [({"wall_time": "1:00"}, "wall_time"), ({"security": None}, "itself")])
def test_an_option_that_cannot_act_is_refused(slurm, options, message):
    with pytest.raises(fedloom.InputError, match=message), fedloom.slurm_cluster(1, 1, "1GB", **options):
        pass
    assert not slurm.jobs("submitted")
