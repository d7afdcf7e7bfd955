import os
import signal

import pytest
from distributed import Client

from fedloom.tasks.dask_executor import DaskExecutor
from fedloom.tasks.local_cluster import local_cluster
from fedloom.tasks.shortcut import Shortcut
from tests.running import wait_for


def note_visit(visits, *, name):
    visits.append(name)
    return os.getpid(), len(visits)


def divide(shared, *, by):
    return shared / by


def die_once(marker):
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


def ready(executor, value):
    """A shared value that the next idle worker already holds."""
    shared = executor.share(value)
    executor.submit(repr, shared).result()
    wait_for(lambda: isinstance(handle := executor.ask(repr, shared), Shortcut) and handle.result())
    return shared


def test_a_worker_keeps_its_copy_of_a_shared_value_until_the_handle_goes(one_worker):
    shared = ready(one_worker, [])
    starts = one_worker.submit, one_worker.ask, one_worker.submit
    assert [start(note_visit, shared, name="me").result()[1] for start in starts] == [1, 2, 3]
    keys = {shared.key, *(copy.key for copy in one_worker._shared[shared].values())}
    del shared
    wait_for(lambda: not keys & set(one_worker.client.who_has()))


def test_an_error_on_the_shortcut_is_the_functions_own(one_worker):
    with pytest.raises(ZeroDivisionError):
        one_worker.ask(divide, ready(one_worker, 1), by=0).result()


@pytest.mark.system
def test_a_worker_that_dies_on_the_shortcut_costs_only_that_call(tmp_path):
    with local_cluster(1) as cluster, Client(cluster.address, set_as_default=False) as client:
        executor = DaskExecutor(client)
        handle = executor.ask(die_once, ready(executor, tmp_path / "died"))
        assert isinstance(handle, Shortcut)
        assert handle.result() == "survived"
        assert (tmp_path / "died").exists()
