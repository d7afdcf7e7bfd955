"""Stores that fail for good are named at once, and only outages are waited for."""

import contextlib
import errno
import os

import fsspec
import pytest

from fedloom.core.errors import InputError, RunError
from fedloom.storage.lease import Lease
from fedloom.storage.store import Store
from tests.data.helpers import load
from tests.faulty_server import behind_a_proxy, self_signed, serving

STORE = Store("s3://bucket/lab")


@pytest.fixture
def endpoint(monkeypatch):
    """Starts a server that answers as given, and makes it the S3 endpoint."""
    forget_clients = fsspec.get_filesystem_class("s3").clear_instance_cache
    monkeypatch.setenv("FEDLOOM_PATIENCE_S", "0")
    with contextlib.ExitStack() as stack:

        def start(answer, certificate=None):
            server = stack.enter_context(serving(answer, certificate))
            monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
            forget_clients()
            return server

        yield start
    forget_clients()


def error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>the server's reason</Message></Error>"


def empty_bucket(request):
    is_listing = request.command == "GET" and "list-type" in request.path
    return (200, "<ListBucketResult/>") if is_listing else (404 if request.command == "HEAD" else 200, "")


def test_a_server_that_ignores_conditional_writes_is_refused(endpoint):
    endpoint(lambda request: (200, "<DeleteResult/>") if request.command == "POST" else empty_bucket(request))
    with pytest.raises(InputError, match="does not support conditional writes"), Lease(STORE, "It"):
        pass


def test_a_server_that_rejects_conditional_writes_is_refused(endpoint):
    def answer(request):
        if "If-None-Match" in request.headers:
            return error(501, "NotImplemented")
        return (200, "<DeleteResult/>") if request.command == "POST" else empty_bucket(request)

    endpoint(answer)
    with pytest.raises(InputError, match="does not support conditional writes"), Lease(STORE, "It"):
        pass


@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOTSUP])
def test_a_folder_without_hard_links_is_refused(tmp_path, monkeypatch, number):
    def link(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(InputError, match="has no hard links"):
        Store(str(tmp_path)).create("lease", b"")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("answer", [error(400, "XUnheardOf"), error(400, "InvalidArgument"), error(405, "Whatever")])
def test_a_refused_request_is_no_outage_and_names_its_cause(endpoint, answer):
    endpoint(lambda _: answer)
    with pytest.raises(RunError, match=r"^Cannot use s3://bucket/lab/blob .*the server's reason"):
        STORE.write("blob", b"")
    with pytest.raises(RunError, match=r"^Cannot use s3://bucket/data"):
        load({"type": "text", "path": "s3://bucket/data"})


@pytest.mark.parametrize("answer", [error(500, "InternalError"), error(502, "XUnheardOf")])
@pytest.mark.system
def test_a_servers_own_error_is_an_outage_on_any_system_and_names_its_cause(endpoint, monkeypatch, answer):
    endpoint(lambda _: answer)
    monkeypatch.delattr(errno, "EREMOTEIO", raising=False)  # as on macOS
    with pytest.raises(RunError, match=r"has not answered for 0 s .*the server's reason"):
        STORE.write("blob", b"")


def test_a_bad_certificate_is_no_outage(endpoint, tmp_path):
    endpoint(empty_bucket, self_signed(tmp_path))
    with pytest.raises(RunError, match=r"has a certificate that is not trusted .*self.signed"):
        STORE.write("blob", b"")


def test_a_server_without_tls_is_no_outage(endpoint, monkeypatch):
    server = endpoint(empty_bucket)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url.replace("http", "https"))
    with pytest.raises(RunError, match="does not speak TLS"):
        STORE.write("blob", b"")


def test_an_endpoint_that_is_no_address_is_named(endpoint, monkeypatch):
    server = endpoint(empty_bucket)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url.removeprefix("http://"))
    with pytest.raises(RunError, match=r"Invalid endpoint.*AWS_ENDPOINT_URL"):
        STORE.write("blob", b"")


def test_a_server_on_this_machine_is_reached_past_the_proxy(endpoint, monkeypatch):
    with serving(lambda _: (502, "")) as proxy:
        behind_a_proxy(monkeypatch, proxy.url)
        server = endpoint(empty_bucket)
        STORE.write("blob", b"")
    assert (proxy.requests, server.requests) == ([], ["PUT /bucket/lab/blob"])
    assert "example.org" in os.environ["no_proxy"]
