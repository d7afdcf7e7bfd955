import contextlib
import os
import shutil
import socket
import subprocess
import sys
from subprocess import PIPE

import pytest

from fedloom.core.errors import InputError, RunError
from fedloom.runtime import addresses, keys
from fedloom.runtime.addresses import MLFLOW
from fedloom.runtime.mlflow.client import call_mlflow, open_tracking
from fedloom.runtime.up_file import listing, up_file


@pytest.fixture
def listener(monkeypatch, tmp_path):
    monkeypatch.setenv("FEDLOOM_HOME", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def served(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def keyed(address):
    return address.replace("//", "//fedloom:secret@")


@contextlib.contextmanager
def listed_by_another_process(started, **env):
    """A process that lists these servers as `fedloom up` does."""
    program = f"from fedloom.runtime.up_file import listing\nwith listing({started}): input('listed\\n')"
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ | env, stdin=PIPE, stdout=PIPE) as process:
        try:
            assert process.stdout.readline() == b"listed\n"
            yield process
        finally:
            process.kill()


def test_the_environment_comes_before_fedloom_up_and_a_server_that_has_stopped_is_ignored(
    listener, served, monkeypatch
):
    with listing({MLFLOW: keyed(served)}):
        assert addresses.address(MLFLOW) == served
        with monkeypatch.context() as patch:
            patch.setenv(MLFLOW, "sqlite:///given")
            assert addresses.address(MLFLOW) == "sqlite:///given"
        listener.close()
        assert addresses.address(MLFLOW) is None
    assert not up_file().exists()


def test_the_file_of_a_killed_fedloom_up_is_not_trusted_although_its_ports_answer(served):
    with listed_by_another_process({MLFLOW: keyed(served)}):
        assert addresses.address(MLFLOW) == served
    assert served.removeprefix("http://") in up_file().read_text()
    assert addresses.answers(served)
    assert addresses.tracking_uri() == addresses.home_database()
    assert keys.with_key(served) == served


def test_a_fedloom_up_on_another_machine_that_shares_the_home_is_not_used(served, monkeypatch):
    with listing({MLFLOW: keyed(served)}):
        monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
        assert addresses.address(MLFLOW) is None


def test_a_password_that_fedloom_up_was_given_serves_the_owners_commands_and_is_in_no_file(served):
    given = served.replace("//", "//me:hunter2@")
    with listed_by_another_process({}, MLFLOW_TRACKING_URI=given):
        assert addresses.address(MLFLOW) == given
        assert "hunter2" not in up_file().read_text()


def test_nothing_is_sent_to_the_port_of_a_fedloom_up_that_has_stopped(listener, served):
    with listing({MLFLOW: keyed(served)}):
        open_tracking(served)
    with pytest.raises(RunError, match="`fedloom up` has stopped"):
        call_mlflow(served, lambda client: client.search_experiments())
    open_tracking.cache_clear()
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_a_key_goes_only_to_its_own_server(served):
    port = int(served.rpartition(":")[2])
    with listing({MLFLOW: keyed(served)}):
        assert keys.with_key(f"http://localhost:{port}/api") == f"{keyed(served)}/api"
        assert keys.link(f"{served}/#/runs?mode=a") == f"{served}/?token=secret#/runs?mode=a"
        for other in (f"http://127.0.0.1:{port + 1}/", f"http://lab.test:{port}/", "sqlite:///mlflow.db"):
            assert keys.with_key(other) == keys.link(other) == other


def test_a_server_that_is_not_there_is_named_without_its_password(listener, monkeypatch):
    server = f"127.0.0.1:{listener.getsockname()[1]}"
    listener.close()
    monkeypatch.setenv(addresses.DASK, f"tcp://someone:hunter2@{server}")
    with pytest.raises(InputError, match=f"is tcp://{server}, where nothing answers"):
        addresses.address(addresses.DASK)


@pytest.mark.parametrize(
    ("url", "shown"),
    [("postgresql://me:a/b#c@d@host/mlflow", "postgresql://host/mlflow"), ("sqlite:////a@b/db", "sqlite:////a@b/db")],
)
def test_a_login_is_left_out_whatever_it_holds(url, shown):
    assert addresses.without_login(url) == shown


def test_a_copy_of_a_home_does_not_use_the_servers_of_the_original(served, tmp_path_factory, monkeypatch):
    copy = tmp_path_factory.mktemp("copy")
    with listing({MLFLOW: keyed(served)}), monkeypatch.context() as patch:
        shutil.copy(up_file(), copy)
        patch.setenv("FEDLOOM_HOME", str(copy))
        assert addresses.address(MLFLOW) is None


def test_a_proxy_does_not_make_a_stopped_server_look_alive(listener, monkeypatch):
    server = f"http://127.0.0.1:{listener.getsockname()[1]}"
    listener.close()
    monkeypatch.setenv("HTTP_PROXY", server)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert not addresses.answers(server)
