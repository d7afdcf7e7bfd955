import os
import shutil
import threading
import time

import pytest
from distributed.comm.core import FatalCommClosedError
from distributed.comm.core import connect as dial

from fedloom.core.errors import RunError
from fedloom.runtime.addresses import answers, socket_file
from fedloom.runtime.dask.client import connect, losses_as_state_lost
from fedloom.runtime.dask.direct_call import _listen
from fedloom.runtime.dask.local_cluster import local_cluster
from tests.flows.strangers import open_to_another_account, public_folder

pytestmark = pytest.mark.system


def test_another_account_cannot_reach_the_socket_of_a_direct_call(one_worker):
    (file,) = one_worker.client.run(_listen).values()
    assert open_to_another_account([file]) == []


def test_a_socket_in_another_accounts_folder_is_not_dialled(one_worker):
    if os.geteuid() != 0:
        pytest.skip("Only root can give a folder away")
    client = one_worker.client
    with public_folder() as folder:
        (folder / "1").symlink_to(socket_file(client.scheduler.address))
        client.sync(dial, f"unix://{folder}:1").abort()
        shutil.chown(folder, user=65534)
        with pytest.raises(FatalCommClosedError, match="another account's"):
            client.sync(dial, f"unix://{folder}:1")


def test_a_cluster_that_has_ended_is_not_waited_for(monkeypatch):
    with public_folder() as folder:
        (folder / "a: b").mkdir()
        monkeypatch.setenv("TMPDIR", str(folder / "a: b"))
        with local_cluster(1) as cluster:
            address = cluster.wait_until_ready()
            client = connect(address)
            assert answers(address)
            sleeping = client.submit(time.sleep, 600)
    assert not answers(address)
    with pytest.raises(RunError, match="has ended"), client, losses_as_state_lost(client, threading.Event()):
        sleeping.result()
