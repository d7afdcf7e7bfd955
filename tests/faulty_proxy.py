"""A reverse proxy on loopback, before a real server, that answers with an error when a test tells it to."""

import collections
import contextlib
import re
import socket
import socketserver
import threading
from dataclasses import dataclass
from urllib.parse import urlsplit

STATUSES = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class Fault:
    status: int
    is_carried_out: bool = False
    """Whether the server gets the request all the same, so that only its answer is lost."""


class Proxy(socketserver.ThreadingTCPServer):
    """`url` stands for `target`. Each request takes the next of `faults`, where None lets it pass."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relay)
        parts = urlsplit(target)
        self.target = (parts.hostname, parts.port)
        self.url = target.replace(f":{parts.port}", f":{self.server_address[1]}", 1)
        self.faults = collections.deque()
        self.answered = collections.Counter()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def fault_for(self, request):
        """The fault for a request such as "POST /api/flows/". A test may put its own function here."""
        with contextlib.suppress(IndexError):
            return self.faults.popleft()


class _Relay(socketserver.BaseRequestHandler):
    """One request, or one websocket. If the server is down, the client is hung up on."""

    def handle(self):
        with contextlib.suppress(OSError):
            received = self._receive_head()
            fault = self.server.fault_for(received.decode("latin-1").partition(" HTTP/")[0])
            is_websocket = re.search(rb"(?im)^upgrade: websocket", received)
            if fault and (is_websocket or not fault.is_carried_out):
                self._refuse(fault.status)
                _copy(self.request, None)
                return
            with socket.create_connection(self.server.target) as server:
                server.sendall(received if is_websocket else _as_last_request(received))
                upload = threading.Thread(target=_copy, args=[self.request, server], daemon=True)
                upload.start()
                _copy(server, None if fault else self.request)
                if fault:
                    self._refuse(fault.status)
                upload.join()

    def _receive_head(self):
        received = b""
        while b"\r\n\r\n" not in received:
            more = self.request.recv(2**16)
            if not more:
                raise ConnectionError
            received += more
        return received

    def _refuse(self, status):
        body = f"<html><body><h1>{status}</h1></body></html>"
        head = f"HTTP/1.1 {status} Error\r\nContent-Type: text/html\r\nContent-Length: {len(body)}\r\nConnection: close"
        self.server.answered[status] += 1
        self.request.sendall(f"{head}\r\n\r\n{body}".encode())
        self.request.shutdown(socket.SHUT_WR)


def _as_last_request(received):
    """The server then hangs up after its answer, so the client's next request comes on a new connection."""
    head, _, body = received.partition(b"\r\n\r\n")
    return re.sub(rb"(?i)\r\nconnection:[^\r]*", b"", head) + b"\r\nConnection: close\r\n\r\n" + body


def _copy(source, destination):
    """Pass on all that comes, and then its end. Without a destination it is thrown away."""
    with contextlib.suppress(OSError):
        while chunk := source.recv(2**16):
            if destination:
                destination.sendall(chunk)
    if destination:
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_WR)
