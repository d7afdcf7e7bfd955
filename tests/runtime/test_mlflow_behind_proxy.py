"""MLflow's own server, behind a proxy that fails each request once."""

import contextlib
import http.client
import math
import os
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
import requests
from mlflow import MlflowClient

from fedloom.core.errors import InputError, RunError
from fedloom.runtime.addresses import answers, reserve
from fedloom.runtime.mlflow.client import attach_files, experiment_id
from fedloom.runtime.mlflow.runs import FinishedRun
from fedloom.runtime.mlflow.tracker import Tracker
from fedloom.runtime.processes import ChildProcess
from tests.running import logged_history, wait_for

pytestmark = pytest.mark.system

PAGE = b"<html>Try again later.</html>"
JSON = b'{"message": "Try again later."}'


def serve(ready, folder, port):
    from mlflow.cli import server

    from fedloom.runtime.mlflow.client import open_tracking

    open_tracking(database := f"sqlite:///{folder}/mlflow.db")
    stores = ["--backend-store-uri", database, "--artifacts-destination", f"{folder}/artifacts"]
    server([*stores, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"])


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """The address of a server that passes artifacts on, as a lab's does."""
    port = reserve(0, "")
    folder = str(tmp_path_factory.mktemp("mlflow"))
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with ChildProcess("MLflow", f"{__name__}:serve", folder, port, env=env) as server:

        def is_up():
            server.check()
            return answers(f"127.0.0.1:{port}")

        wait_for(is_up, 300)
        requests.get(f"http://127.0.0.1:{port}/health", timeout=300)
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def proxy(origin, handle):
    """`handle(request, forward)` gives a status and a body, or None to hang up. `forward()` gives the origin's."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {"Content-Type": self.headers.get("Content-Type", "")}

            def forward():
                with contextlib.closing(http.client.HTTPConnection(origin.removeprefix("http://"))) as connection:
                    connection.request(self.command, self.path, body, headers)
                    response = connection.getresponse()
                    return response.status, response.read()

            if answer := handle(f"{self.command} {self.path} {body}", forward):
                self.send_response(answer[0])
                self.send_header("Content-Length", str(len(answer[1])))
                self.end_headers()
                self.wfile.write(answer[1])

        do_GET = do_PUT = do_POST = do_PATCH = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def no_pauses():
    with mock.patch("tenacity.wait_exponential", return_value=lambda _: 0), mock.patch.dict(os.environ):
        os.environ["FEDLOOM_PATIENCE_S"] = "60"
        yield


@pytest.mark.parametrize(
    ("answer", "arrives"),
    [
        ((408, PAGE), False),
        ((429, JSON), False),
        ((500, PAGE), True),
        ((502, JSON), True),
        ((504, b""), True),
        (None, True),
    ],
    ids=["408", "429", "500", "502", "504", "hanging up"],
)
def test_a_failure_of_each_request_loses_nothing_and_doubles_nothing(origin, request, answer, arrives):
    seen = Counter()

    def fail_once(sent, forward):
        # These carry the time, so a repeat is not the same request.
        kind = sent.split(" b'")[0] if "runs/create" in sent or "runs/update" in sent else sent
        seen[kind] += 1
        if seen[kind] > 1:
            return forward()
        if arrives:
            forward()
        return answer

    files = {"weights.safetensors": os.urandom(2**16), "history.csv": b"round\n1\n"}
    rows = [{"round": round, "loss": 1 / round, "epsilon": math.inf} for round in (1, 2, 3)]
    with proxy(origin, fail_once) as uri:
        tracker = Tracker.create(uri, request.node.name, None, {"seed": "0"}, {})
        tracker.log(rows[:2])
        tracker.end("interrupted", "")
        tracker = Tracker.reopen(uri, tracker.run_id)
        tracker.log(rows)
        attach_files(uri, tracker.run_id, files)
        tracker.end("finished", "")
        with FinishedRun(uri, tracker.run_id, {}, 3).files(*files) as fetched:
            assert [file.read_bytes() for file in fetched] == list(files.values())

    direct = MlflowClient(origin)
    (run,) = direct.search_runs([tracker.experiment_id])
    assert (run.info.status, run.data.params) == ("FINISHED", {"seed": "0"})
    history = logged_history(direct, tracker.run_id)
    assert list(history["loss"]) == [1, 1 / 2, 1 / 3]
    assert history["epsilon"].notna().all()


def test_a_request_that_arrives_after_its_repeat_leaves_no_second_run(origin):
    late = []

    def hold_back_the_first(sent, forward):
        if "runs/create" in sent and not late:
            late.append(forward)
            return 504, PAGE
        return forward()

    with proxy(origin, hold_back_the_first) as uri:
        tracker = Tracker.create(uri, "late", None, {}, {})
        assert late[0]()[0] == 200
        tracker.end("finished", "")
    assert [run.info.run_id for run in MlflowClient(origin).search_runs([tracker.experiment_id])] == [tracker.run_id]


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [(403, InputError, "refuses us"), (413, RunError, "A request to"), (501, RunError, "A request to")],
)
def test_what_waiting_cannot_mend_is_not_waited_for(origin, status, error, message):
    with proxy(origin, lambda sent, forward: (status, JSON)) as uri, pytest.raises(error, match=message):
        experiment_id(uri, "any")
    with proxy(origin, lambda sent, forward: (status, PAGE) if sent.startswith("PUT") else forward()) as uri:
        tracker = Tracker.create(uri, "refused", None, {}, {})
        tracker.end("finished", "")
        with pytest.raises(error, match=message):
            attach_files(uri, tracker.run_id, {"a": b"a"})
