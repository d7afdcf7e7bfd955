"""What another account and a foreign page can do with a `fedloom run` that has started its own servers."""

import socket
import stat

import pytest

from tests.flows.served import browser_page
from tests.flows.strangers import answers_to_foreign_pages, listening, open_to_another_account, public_folder
from tests.running import Cli, wait_for, write_options

pytestmark = pytest.mark.system

HELD_LOSS = """
import os, pathlib, time
from torch.nn.functional import cross_entropy

def loss(outputs, targets):
    gate = pathlib.Path(os.environ["TMPDIR"]).with_name("gate")
    if any(gate.with_name("lab").glob("runs/*/checkpoints/*")):
        gate.touch(exist_ok=True)
        while not gate.with_name("go").exists():
            time.sleep(0.1)
    return cross_entropy(outputs, targets)
"""
OPTIONS = {
    "data": {"source": {"type": "leaf_synthetic", "users": 10}},
    "train": {"loss": "held:loss", "batch_size": "full"},
    "stop": {"rounds": 300},
}


@pytest.fixture(scope="module")
def folder():
    with public_folder() as folder:
        for name in ("home", "tmp"):
            (folder / name).mkdir()
            (folder / name).chmod(0o755)
        (folder / "held.py").write_text(HELD_LOSS)
        yield folder


@pytest.fixture(scope="module")
def run(folder):
    """A run that is held in the middle, of a user whose umask keeps nothing private."""
    cli = Cli({"FEDLOOM_HOME": str(folder / "home"), "TMPDIR": str(folder / "tmp")})
    with cli.start("run", write_options(folder, OPTIONS), "--workers=2", "--store", folder / "lab", umask=0) as process:
        try:
            wait_for(lambda: (folder / "gate").exists() or process.poll() is not None)
            assert process.poll() is None, process.stderr.read()
            yield process
        finally:
            process.kill()


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_the_stranger_does_get_in_where_nothing_is_closed(folder):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "open"))
        listener.listen()
        (folder / "open").chmod(0o777)
        assert open_to_another_account([folder / "open"]) == [str(folder / "open")]


def test_another_account_is_refused_at_every_socket(run):
    ports, files = listening(run.pid)
    assert open_to_another_account([*ports, *files]) == []
    assert len(ports) == 1
    assert len(files) >= 5  # The scheduler, and two workers with their nannies.


def test_a_foreign_page_is_refused_at_every_port(run):
    with browser_page() as page:
        assert list(answers_to_foreign_pages(page, listening(run.pid)[0]).values()) == [{403, "refused"}]


def test_another_account_can_read_nothing_in_the_home_or_among_the_temporary_files(run, folder):
    files = files_in(folder / "home") + files_in(folder / "tmp")
    assert folder / "home/mlflow.db" in files
    assert open_to_another_account(files) == []
    assert [path for path in (folder / "home").rglob("*") if path.stat().st_mode & 0o077] == []


def test_the_run_ends_well_and_its_store_is_open_to_the_lab(run, folder):
    (folder / "go").touch()
    stdout, stderr = run.communicate(timeout=120)
    assert run.returncode == 0, stderr
    assert "it ran its 300 rounds" in stdout
    assert "has not recorded" not in stderr
    assert {stat.S_IMODE(file.stat().st_mode) for file in files_in(folder / "lab")} == {0o666}
