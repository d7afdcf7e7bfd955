"""What a worker takes on from its driver: the environment, the working folder and the import path."""

import importlib.util
import os
from pathlib import Path

import pytest

from fedloom.runtime.dask.executor import DaskExecutor


def look(shared=None):
    can_import = bool(importlib.util.find_spec("beside_the_script"))
    return os.environ.get("LAB_SECRET"), Path.cwd(), can_import, os.environ["OMP_NUM_THREADS"]


@pytest.fixture
def elsewhere(one_worker, tmp_path, monkeypatch):
    """Changes this process's surroundings, after the worker has begun."""
    (tmp_path / "beside_the_script.py").touch()
    monkeypatch.setenv("LAB_SECRET", "hunter2")
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_our_workers_find_what_each_driver_has(one_worker, elsewhere, monkeypatch):
    first = DaskExecutor(one_worker.client, is_ours=True)
    monkeypatch.delenv("LAB_SECRET")
    second = DaskExecutor(one_worker.client, is_ours=True)
    shared = first.share(None)
    first.deliver(shared)

    assert first.submit(look).result() == ("hunter2", elsewhere, True, "1")
    assert second.submit(look).result() == (None, elsewhere, True, "1")
    assert first.submit_direct(look, shared).result() == ("hunter2", elsewhere, True, "1")
    first.close()


def test_any_other_cluster_is_sent_nothing_and_keeps_its_own(one_worker, elsewhere):
    own = one_worker.submit(look).result()
    assert DaskExecutor(one_worker.client).submit(look).result() == own
    assert own[0] is None
    DaskExecutor(one_worker.client, is_ours=True).submit(look).result()
    assert DaskExecutor(one_worker.client).submit(look).result() == own
