"""Another account and a foreign web page, which knock at the sockets of a process that a test has started."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

REBOUND = "rebound.test"
"""A foreign name that the tests' browser takes for 127.0.0.1."""
_NOBODY = 65534

# It changes its account once it has its modules, which nobody may be unable to read.
_KNOCK = f"""
import contextlib, encodings.idna, http.client, json, os, socket, ssl, sys

def request(port, method, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(method, path, "{{}}" if method == "POST" else None, headers)
    return connection.getresponse().status

def web(port):
    upgrade = dict(Connection="Upgrade", Upgrade="websocket")
    upgrade |= {{"Sec-WebSocket-Key": "A" * 22 + "==", "Sec-WebSocket-Version": "13"}}
    return [
        request(port, "GET", "/"),
        request(port, "GET", "/api/health"),
        request(port, "GET", "/health?token=guess", Authorization="Basic Z3Vlc3M6Z3Vlc3M="),
        request(port, "POST", "/api/flow_runs/filter"),
        request(port, "POST", "/api/2.0/mlflow/experiments/search"),
        request(port, "GET", "/api/events/out", **upgrade),
    ]

def tls(port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    with context.wrap_socket(socket.create_connection(("127.0.0.1", port), 60)) as connection:
        return connection.recv(1)  # Dask speaks first.

def is_open(place):
    if isinstance(place, int):
        try:
            return not set(web(place)) <= {{401, 403}}
        except ConnectionError:
            pass
        except http.client.BadStatusLine:
            return True  # It answers, in a protocol of its own.
        with contextlib.suppress(ssl.SSLError, ConnectionError):
            return bool(tls(place))
        return False
    try:
        if os.path.isfile(place):
            open(place).close()
        else:
            socket.socket(socket.AF_UNIX).connect(place.replace("@", chr(0), place.startswith("@")))
    except PermissionError:
        return False
    return True

os.setgroups([])
os.setgid({_NOBODY})
os.setuid({_NOBODY})
print(json.dumps([place for place in json.loads(sys.argv[1]) if is_open(place)]))
"""

_TRY_EVERYTHING = """async (origin) => {
  const embed = (tag, src) => new Promise((done) => {
    document.body.append(Object.assign(document.createElement(tag), {src, onload: done, onerror: done}));
  });
  const blind = {mode: "no-cors", credentials: "include"};
  const post = (path, body) => fetch(origin + path, {...blind, method: "POST", body: new Blob([JSON.stringify(body)])});
  await Promise.allSettled([
    post("/api/variables/", {name: "planted", value: 1}),
    post("/api/2.0/mlflow/experiments/create", {name: "planted"}),
    fetch(origin + "/api/health", blind),
    embed("iframe", origin + "/"),
    embed("script", origin + "/health"),
  ]);
  return new Promise((done) => {
    const socket = new WebSocket(origin.replace("http", "ws") + "/api/events/out", "prefect");
    socket.onopen = () => done("open");
    socket.onerror = () => done("refused");
  });
}"""


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def listening(pid):
    """The ports, and the files of the Unix sockets, at which a process and its descendants listen."""
    ports = set()
    files = set()
    for process in family(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.net_connections("inet"):
                if each.status == psutil.CONN_LISTEN:
                    assert each.laddr.ip == "127.0.0.1"
                    ports.add(each.laddr.port)
            # A socket whose file is gone has taken its one caller.
            named = {each.laddr for each in process.net_connections("unix")}
            files |= {name for name in named if name.startswith("@") or Path(name).is_socket()}
    return sorted(ports), sorted(files)


def open_to_another_account(places):
    """Those of these ports, Unix sockets and files that let in a process of the account nobody."""
    if os.geteuid() != 0:
        pytest.skip("Only root can act as another account")
    listed = json.dumps([place if isinstance(place, int) else str(place) for place in places])
    done = subprocess.run([sys.executable, "-I", "-c", _KNOCK, listed], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def public_folder():
    """A folder that every account can enter. Pytest's own are private, which would hide an open file in them."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def foreign_site():
    """A server with an empty page. Its `headers` are those of every request that it has had."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.headers.append(self.headers)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<body></body>")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.headers = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def answers_to_foreign_pages(page, ports):
    """For each port, what pages of other origins get: the statuses of their requests, and their websockets' fate."""
    answers = {}
    statuses = []
    # Playwright's own events leave out the answers that Chromium hides from the page.
    network = page.context.new_cdp_session(page)
    network.on("Network.responseReceivedExtraInfo", lambda event: statuses.append(event["statusCode"]))
    network.send("Network.enable")
    with foreign_site() as site:
        for port in ports:
            answers[port] = set()
            for host in ("127.0.0.1", REBOUND):
                page.goto(f"http://{host}:{site.server_port}/")
                page.wait_for_load_state("networkidle")
                statuses.clear()
                answers[port].add(page.evaluate(_TRY_EVERYTHING, f"http://127.0.0.1:{port}"))
                answers[port].add(page.evaluate(_TRY_EVERYTHING, f"http://{REBOUND}:{port}"))
                answers[port].update(statuses)
        page.goto("about:blank")
    network.detach()
    # Cookies and logins are what a browser sends unasked.
    assert not [each for each in site.headers if each["Cookie"] or each["Authorization"]]
    return answers
