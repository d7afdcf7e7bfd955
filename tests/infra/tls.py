"""Calling at the port of a Dask server that a test has started."""

import contextlib
import socket
import ssl


def is_greeted(address, certificate):
    """Whether the server begins its handshake with a caller who has this certificate's file, or none."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    if certificate:
        context.load_cert_chain(certificate)
    with contextlib.suppress(ssl.SSLError, ConnectionError), context.wrap_socket(socket.socket()) as connection:
        connection.settimeout(60)
        connection.connect(tuple(address))
        return bool(connection.recv(1))
    return False
