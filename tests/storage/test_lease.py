import contextlib
import errno
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedloom.storage import lease
from fedloom.storage.lease import Lease, LeaseHeld, LeaseLost
from fedloom.storage.store import Store
from tests.running import wait_for

HOLD = """
import sys
from fedloom.storage.lease import Lease
from fedloom.storage.store import Store
with Lease(Store(sys.argv[1]), "It"):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def folder(tmp_path):
    return Store(str(tmp_path))


def test_a_live_process_keeps_it_and_a_killed_one_does_not(folder):
    command = [sys.executable, "-c", HOLD, folder.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(LeaseHeld, match=f"It is in use by process {holder.pid} on"), Lease(folder, "It"):
            pass
        holder.kill()
    with Lease(folder, "It") as taken:
        taken.check()
    assert Lease(folder, "It").holder() is None


def test_one_of_many_racers_gets_it(folder):
    together = threading.Barrier(8)

    def race(_):
        with contextlib.ExitStack() as stack:
            stack.callback(together.wait)
            together.wait()
            with contextlib.suppress(LeaseHeld):
                stack.enter_context(Lease(folder, "It"))
                together.wait()
                return True
            together.wait()
        return False

    for _ in range(5):
        with ThreadPoolExecutor(8) as pool:
            assert sum(pool.map(race, range(8))) == 1


def test_another_machine_keeps_it_while_it_sends_heartbeats(folder, monkeypatch):
    monkeypatch.setattr(lease, "machine", lambda: threading.current_thread().name)
    with Lease(folder, "It", heartbeat_s=0.05), ThreadPoolExecutor(1) as elsewhere:
        assert elsewhere.submit(Lease(folder, "It", heartbeat_s=1).holder).result()


def test_a_silent_machine_loses_it_and_learns_so(folder):
    with Lease(folder, "It", heartbeat_s=60) as silent:
        # The host's name and the process id stay ours, as they may between containers.
        entry = json.loads(folder.read("lease/000000001"))
        folder.write("lease/000000001", json.dumps(entry | {"machine": "another"}).encode())
        with Lease(folder, "It", heartbeat_s=0.02) as successor:
            successor.check()
            with pytest.raises(LeaseLost, match="taken over"):
                silent.check()


def test_it_is_released_once_a_full_disk_has_room_again(folder, monkeypatch):
    def no_room(fd):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with Lease(folder, "It", heartbeat_s=0.5):
        monkeypatch.setattr(os, "fsync", no_room)
    assert Lease(folder, "It").holder()
    monkeypatch.undo()
    wait_for(lambda: not Lease(folder, "It").holder(), 10)
