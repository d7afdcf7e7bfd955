"""The keys of our web servers. A server makes a new one as it starts, and reports it as the login in its address."""

import base64
import json
import os
import secrets
from urllib.parse import unquote, urlsplit

from fedloom.runtime.addresses import MLFLOW, PREFECT, without_login
from fedloom.runtime.up_file import started_by_up

TOKEN = "token"
"""The parameter in which a link brings a key."""
_PREFECT_HEADERS = "PREFECT_CLIENT_CUSTOM_HEADERS"


def new_address(port: int) -> str:
    """A server's address on loopback, with a new key."""
    return f"http://fedloom:{secrets.token_hex(24)}@127.0.0.1:{port}"


def login_of(address: str) -> str | None:
    """The `user:password` in an address."""
    parts = urlsplit(address)
    return f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None


def authorization(login: str) -> str:
    """The value of the header that presents a `user:password`."""
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def prefect_variables(address: str) -> dict[str, str]:
    """The variables that send Prefect's client to a server. A login is set apart, since errors quote the address."""
    login = login_of(address)
    if not login:
        return {PREFECT: address}
    # Some of Prefect's websockets give the login only once they are open, which is too late for a guard or a proxy.
    headers = json.loads(os.environ.get(_PREFECT_HEADERS) or "{}") | {"Authorization": authorization(login)}
    return {PREFECT: without_login(address), "PREFECT_API_AUTH_STRING": login, _PREFECT_HEADERS: json.dumps(headers)}


def servers_of_up() -> list[str]:
    """The origins, with their keys, of the web servers that this home's running `fedloom up` has started."""
    listed = filter(None, map(started_by_up, (PREFECT, MLFLOW)))
    return [address.removesuffix("/api") for address in listed]


def with_key(url: str) -> str:
    """An address at a server of the running `fedloom up`, with that server's key. Any other is returned as it is."""
    parts = urlsplit(url)
    for server in map(urlsplit, servers_of_up()):
        if parts.netloc in (f"127.0.0.1:{server.port}", f"localhost:{server.port}"):
            # Never by the name localhost: another account may have the same port of ::1.
            return parts._replace(netloc=server.netloc).geturl()
    return url


def is_of_up(url: str) -> bool:
    """Whether an address without a key is at a server that the running `fedloom up` has started."""
    return with_key(url) != url


def link(url: str) -> str:
    """The link that lets a browser in to a page. The page's address has its server's key, or is `fedloom up`'s."""
    url = with_key(url)
    key = urlsplit(url).password
    if not key:
        return url
    parts = urlsplit(without_login(url))
    query = "&".join(filter(None, [parts.query, f"{TOKEN}={key}"]))
    return parts._replace(path=parts.path or "/", query=query).geturl()
