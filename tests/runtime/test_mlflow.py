import errno
import http.server
import json
import logging
import math
import os
import sqlite3
import threading
import traceback
from importlib import resources
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests
from mlflow.entities import Metric
from sqlalchemy.exc import OperationalError

from fedloom.core.errors import InputError, RunError
from fedloom.runtime.mlflow import pages
from fedloom.runtime.mlflow.bulk_metrics import log_metrics
from fedloom.runtime.mlflow.client import call_mlflow, experiment_id
from fedloom.runtime.mlflow.tracker import Tracker

pytestmark = pytest.mark.system


@pytest.fixture
def uri(mlflow):
    return mlflow.tracking_uri


@pytest.fixture
def answering():
    """Makes the address, with a login, of a server that gives one status to everything."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.logins.append(self.headers["Authorization"])
            self.send_error(server.status)

    def address(status):
        server.status, server.logins = status, []
        return f"http://someone:hunter2@127.0.0.1:{server.server_port}", server.logins

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server, mock.patch.dict(os.environ):
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield address
        server.shutdown()


def losing_first_answer(method):
    calls = []

    def call(*arguments, **keywords):
        calls.append(method(*arguments, **keywords))
        if len(calls) == 1:
            raise requests.ConnectionError
        return calls[-1]

    return call


def points(mlflow, tracker, name="loss"):
    return sorted((each.step, each.value) for each in mlflow.get_metric_history(tracker.run_id, name))


def rows(*rounds):
    return [{"round": round, "loss": 1 / round} for round in rounds]


def test_a_lost_answer_makes_no_second_run_and_no_second_point(mlflow, uri, monkeypatch):
    monkeypatch.setattr(mlflow, "create_run", losing_first_answer(mlflow.create_run))
    tracker = Tracker.create(uri, "lost answers", None, {"seed": "0"}, {})
    monkeypatch.setattr(mlflow, "log_batch", losing_first_answer(mlflow.log_batch))
    tracker.log(rows(1, 2))
    tracker.end("finished", "")

    (run,) = mlflow.search_runs([tracker.experiment_id])
    assert (run.info.status, run.data.params) == ("FINISHED", {"seed": "0"})
    assert points(mlflow, tracker) == [(1, 1), (2, 0.5)]


def test_nothing_is_written_past_a_gap_so_a_resume_fills_it(mlflow, uri, monkeypatch):
    tracker, queued = Tracker.create(uri, "gaps", None, {}, {}), threading.Event()
    log_batch = mlflow.log_batch

    def failing_at_round_2(run_id, metrics=(), **others):
        queued.wait()
        if metrics and metrics[0].step == 2:
            raise requests.ConnectionError
        log_batch(run_id, metrics, **others)

    with monkeypatch.context() as patch:
        patch.setenv("FEDLOOM_PATIENCE_S", "0")
        patch.setattr(mlflow, "log_batch", failing_at_round_2)
        for round in (1, 2, 4):
            tracker.log(rows(round))
        queued.set()
        with pytest.raises(RunError, match="has not answered"):
            tracker.end("finished", "")

    tracker = Tracker.reopen(uri, tracker.run_id)
    tracker.log(rows(1, 2, 4))
    tracker.end("finished", "")
    assert points(mlflow, tracker) == [(1, 1), (2, 0.5), (4, 0.25)]


def test_metrics_in_bulk_are_stored_as_mlflow_stores_them(mlflow, uri, monkeypatch):
    ours, theirs = (each.run_id for each in finished_runs(uri, "bulk", 2))
    for steps in range(1, 31), range(31, 61):
        batch = [Metric("loss", 1 / step, 1000 + steps.start, step) for step in steps]
        batch += [Metric("ε/limit", math.inf * (-1) ** step, 1000, step) for step in steps]
        mlflow.log_batch(theirs, batch)
        with monkeypatch.context() as patch:
            patch.setattr(mlflow, "log_batch", None)
            log_metrics(mlflow, ours, batch)
    log_metrics(mlflow, ours, batch)  # A repeat adds nothing.

    def stored(run_id):
        histories = [each for name in ("loss", "ε/limit") for each in mlflow.get_metric_history(run_id, name)]
        latest = mlflow.get_run(run_id).data.to_proto().metrics
        return [sorted((m.key, m.step, m.value, m.timestamp) for m in each) for each in (histories, latest)]

    assert stored(ours) == stored(theirs)
    assert len(stored(ours)[0]) == 120


def test_metrics_in_bulk_are_refused_for_a_deleted_run(mlflow, uri):
    tracker = Tracker.create(uri, "bulk", None, {}, {})
    mlflow.delete_run(tracker.run_id)
    with pytest.raises(RunError, match="deleted"):
        call_mlflow(uri, lambda client: log_metrics(client, tracker.run_id, [Metric("a", 1, 0, n) for n in range(99)]))


def finished_runs(uri, experiment, count):
    trackers = [Tracker.create(uri, experiment, None, {}, {}) for _ in range(count)]
    for tracker in trackers:
        tracker.end("finished", "")
    return trackers


@pytest.mark.parametrize("deleted", ["runs", "experiment"])
def test_resuming_a_deleted_run_restores_it_alone(mlflow, uri, deleted):
    resumed, other = finished_runs(uri, f"deleted {deleted}", 2)
    for tracker in resumed, other:
        mlflow.delete_run(tracker.run_id)
    if deleted == "experiment":
        mlflow.delete_experiment(resumed.experiment_id)
    Tracker.reopen(uri, resumed.run_id).end("interrupted", "")
    assert [(run.info.run_id, run.info.status) for run in mlflow.search_runs([resumed.experiment_id])] == [
        (resumed.run_id, "KILLED")
    ]
    assert mlflow.get_experiment(resumed.experiment_id).lifecycle_stage == "active"


def test_the_name_of_a_deleted_experiment_starts_a_new_one(mlflow, uri):
    for _ in range(2):
        (tracker,) = finished_runs(uri, "deleted", 1)
        assert [run.info.run_id for run in mlflow.search_runs([tracker.experiment_id])] == [tracker.run_id]
        mlflow.delete_experiment(tracker.experiment_id)
    assert experiment_id(uri, "deleted") != tracker.experiment_id
    assert mlflow.get_run(tracker.run_id).info.lifecycle_stage == "deleted"


def test_names_that_mlflow_refuses_are_logged_under_readable_and_distinct_ones(mlflow, uri):
    names = ["args.<=50K", "args.>=50K", "a//b", "a/", "/a", "a/./b", "..", ".", "", "x" * 300, "x" * 301, "ε/top 5:1"]
    tracker = Tracker.create(uri, "odd names", None, {name: name for name in names}, {})
    tracker.log([{"round": 1, "top@5": 0.5}])
    tracker.tag({"extended.a=b": "c"})
    tracker.end("finished", "")
    tracker = Tracker.reopen(uri, tracker.run_id)
    tracker.log([{"round": 1, "top@5": 0.5}])
    tracker.end("finished", "")

    data = mlflow.get_run(tracker.run_id).data
    keys = {name: key for key, name in data.params.items()}
    assert (sorted(keys), keys["ε/top 5:1"], keys["args.<=50K"][:11]) == (sorted(names), "ε/top 5:1", "args.__50K-")
    (metric,) = set(data.metrics) - {"round"}
    assert points(mlflow, tracker, metric) == [(1, 0.5)]


def test_a_run_whose_params_are_refused_is_not_left_running(mlflow, uri, monkeypatch):
    monkeypatch.setattr("fedloom.runtime.mlflow.tracker._legal_key", lambda key: key)
    with pytest.raises(RunError, match="<=50K"):
        Tracker.create(uri, "refused params", None, {"<=50K": "0"}, {})
    assert [run.info.status for run in mlflow.search_runs([experiment_id(uri, "refused params")])] == ["FAILED"]


def test_a_run_of_another_server_is_named(uri):
    with pytest.raises(InputError, match="has no run 0123"):
        Tracker.reopen(uri, "0123")


def test_a_run_that_never_gets_going_is_not_left_running(mlflow, uri):
    tracker = Tracker.create(uri, "stillborn", None, {}, {})
    with pytest.raises(RunError), tracker.failing_on_error():
        raise RunError("No room.")
    assert mlflow.get_run(tracker.run_id).info.status == "FAILED"


def test_a_full_database_is_named_and_not_waited_for(mlflow, uri, caplog, monkeypatch):
    def fill(client):
        with client._tracking_client.store.ManagedSessionMaker(read_only=False) as session:
            database = session.connection()
            limit = database.exec_driver_sql("PRAGMA max_page_count").scalar()
            database.exec_driver_sql("PRAGMA max_page_count = 1")
            try:
                database.exec_driver_sql("CREATE TABLE filler AS SELECT zeroblob(10000000)")
            finally:
                database.exec_driver_sql(f"PRAGMA max_page_count = {limit}")

    monkeypatch.setattr(logging.getLogger("mlflow"), "propagate", True)
    with pytest.raises(RunError, match=r"The disk that holds /.*mlflow\.db is full"):
        call_mlflow(uri, fill)
    assert "SQL" not in caplog.text


def test_a_used_up_quota_is_not_taken_for_an_outage(mlflow, uri, monkeypatch):
    def write(client):
        with client._tracking_client.store.ManagedSessionMaker(read_only=False):
            raise OperationalError("COMMIT", (), sqlite3.OperationalError("disk I/O error"))

    def over_quota(fd):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setenv("FEDLOOM_PATIENCE_S", "0")
    with pytest.raises(RunError, match="has not answered"):
        call_mlflow(uri, write)
    monkeypatch.setattr(os, "fsync", over_quota)
    with pytest.raises(RunError, match=r"The disk that holds /.* is full"):
        call_mlflow(uri, write)


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [
        (401, InputError, "refuses us"),
        (403, InputError, "allowed-hosts"),
        (503, RunError, "has not answered for 0 s"),
        (400, RunError, "failed: .* error code 400"),
        (404, RunError, "failed: .* error code 404"),
    ],
)
def test_only_an_outage_is_waited_for_and_no_error_has_the_password(answering, monkeypatch, status, error, message):
    monkeypatch.setenv("FEDLOOM_PATIENCE_S", "0")
    address, logins = answering(status)
    with pytest.raises(error, match=message) as raised:
        experiment_id(address, "any")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    assert logins[-1] == "Basic c29tZW9uZTpodW50ZXIy"


def test_a_request_that_can_never_be_sent_is_not_waited_for(answering, monkeypatch):
    monkeypatch.setenv("FEDLOOM_PATIENCE_S", "0")
    address, _ = answering(200)
    with pytest.raises(RunError, match=r"TLS|SSL") as raised:
        experiment_id(address.replace("http", "https"), "any")
    assert "has not answered" not in str(raised.value)
    monkeypatch.setenv("MLFLOW_TRACKING_CLIENT_CERT_PATH", "missing.pem")
    with pytest.raises(RunError, match=r"^A request to .*missing\.pem"):
        experiment_id(address.replace("http", "https") + "/other", "any")


def test_mlflows_pages_know_every_key_of_our_saved_view():
    scripts = (resources.files("mlflow") / "server/js/build/static/js").glob("*.js")
    source = b"".join(script.read_bytes() for script in scripts)
    view = json.loads(pages.comparison_view("loss", ""))
    keys = [
        *view,
        *view["compareRunCharts"][0],
        *view["compareRunSections"][0],
        *dict(
            parse_qsl(
                urlsplit(pages.mlflow_page("http://mlflow", "1", pages.view_path("ours")).partition("#")[2]).query
            )
        ),
    ]
    assert [key for key in [*keys, pages.view_tag("")] if key.encode() not in source] == []
