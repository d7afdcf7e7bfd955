import os
import stat
import subprocess

import pytest

import fedloom
from fedloom.core.environment import writable_home
from fedloom.core.errors import InputError
from fedloom.core.permissions import close_to_others
from fedloom.storage.store import Store

TINY = {"data": {"source": {"type": "leaf_synthetic", "users": 5}}, "stop": {"rounds": 1}}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home that is not there yet, of a user whose umask shares files with their group."""
    monkeypatch.setenv("FEDLOOM_HOME", str(tmp_path / "home"))
    before = os.umask(0o002)
    yield tmp_path / "home"
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes(folder):
    return {mode(path) for path in [folder, *folder.rglob("*")]}


def test_a_home_that_a_simulation_creates_is_private(home):
    fedloom.simulate(TINY)
    assert modes(home) == {0o700, 0o600}


def test_what_any_program_adds_to_the_home_is_private(home):
    subprocess.run("mkdir artifacts && touch artifacts/weights", shell=True, cwd=writable_home(), check=True)
    assert modes(home) == {0o700, 0o600}


def test_an_open_home_is_closed_but_not_the_users_own_files_or_what_a_link_leads_to(home, tmp_path):
    (home / "store/runs").mkdir(parents=True)
    (tmp_path / "lab").mkdir()
    for file in (home / "store/runs/record", home / "mlflow.db", home / "notes", tmp_path / "lab/data"):
        file.touch()
    (home / "cache").symlink_to(tmp_path / "lab")
    writable_home()
    (home / "store/runs/later").touch()
    assert (mode(home), mode(home / "mlflow.db"), modes(home / "store")) == (0o700, 0o600, {0o700, 0o600})
    assert (mode(home / "notes"), modes(tmp_path / "lab")) == (0o664, {0o775, 0o664})


def test_a_folder_that_everyone_shares_is_refused_as_a_home_and_left_as_it_is(home):
    home.mkdir()
    home.chmod(0o1777)
    with pytest.raises(InputError, match=r"is shared with other accounts.*Set FEDLOOM_HOME"):
        writable_home()
    assert mode(home) == 0o1777


def test_a_store_outside_the_home_follows_the_umask(home, tmp_path):
    (private := writable_home() / "weights").touch()
    store = Store.at(tmp_path / "lab")
    store.write("runs/record", b"")
    store.put_file("runs/weights", private)
    assert modes(tmp_path / "lab") == {0o775, 0o664}


def test_a_file_that_output_goes_to_can_be_closed(home, tmp_path):
    with (tmp_path / "up.log").open("w") as file:
        close_to_others(file.fileno())
    assert mode(tmp_path / "up.log") == 0o600
