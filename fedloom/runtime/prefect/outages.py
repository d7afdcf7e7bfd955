"""Waiting out an outage of Prefect's server, or of a proxy before it.

Left to itself, Prefect's client gives up within a minute, or at once, and the flow run fails with it. It has no hook
for this, and a deployment's client is made before any of our code runs. So we wrap the methods that send.
Every request may be repeated: Prefect gives flow runs and changes of state keys by which its server knows a repeat.
"""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import httpx
from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient
from prefect.events.clients import PrefectEventsClient
from prefect.exceptions import TerminationSignal
from prefect.runtime import deployment
from prefect.settings import get_current_settings
from websockets.exceptions import ConnectionClosed, InvalidMessage, InvalidStatus

from fedloom.core.errors import RunError
from fedloom.core.retry import IsOutage, is_awaited, retry, retry_async, root_cause
from fedloom.runtime.addresses import without_login
from fedloom.storage.failures import is_transient_status

_INTERRUPTIONS = (KeyboardInterrupt, SystemExit, TerminationSignal)
_UNANSWERED = (httpx.TransportError, OSError, ConnectionClosed, InvalidMessage)
_LAST_WORDS_S = 2.0
"""For how long a flow run that was interrupted tries to tell the server so."""

_is_dispensable = ContextVar("is_dispensable", default=False)


@dataclass
class _Server:
    """A Prefect server that this process has used."""

    name: str
    users: int = 0
    is_given_up: bool = False
    """Whether nothing waits for it until it answers again. Otherwise each queued log line would hold up the exit."""

    @contextlib.contextmanager
    def asking(self) -> Iterator[IsOutage]:
        """Enclose a request with all its repeats, and give the test of whether an error is worth another."""
        handled = sys.exception()
        interruption = handled if isinstance(handled, _INTERRUPTIONS) else None
        deadline = time.monotonic() + (_LAST_WORDS_S if interruption else math.inf)
        is_dispensable = _is_dispensable.get()

        def is_worth_waiting(error: BaseException) -> bool:
            is_wanted = self.users > 0 and not self.is_given_up and not is_dispensable
            return is_wanted and time.monotonic() < deadline and _is_outage(error)

        if is_dispensable and is_awaited(self.name):
            raise RunError(f"{self.name} does not answer.")
        try:
            yield is_worth_waiting
        except (*_INTERRUPTIONS, RunError):
            self.is_given_up = True
            raise
        except Exception as error:
            if not _is_outage(error):
                raise
            if not is_dispensable:
                self.is_given_up = True
            if interruption:
                raise interruption from None
            # Prefect would retry its own kinds of error.
            raise RunError(f"{self.name} does not answer ({root_cause(error)}).") from error
        self.is_given_up = False


_servers: dict[bytes, _Server] = {}


@contextlib.contextmanager
def waiting_out_outages() -> Iterator[None]:
    """Make this process's requests to the current Prefect server wait while it is down."""
    _wrap_prefects_clients()
    url = get_current_settings().api.url or ""
    server = _servers.setdefault(httpx.URL(url).netloc, _Server(f"Prefect at {without_login(url)}"))
    server.users += 1
    server.is_given_up = False
    try:
        yield
    finally:
        # A deployment's flow run reports its last state after this block, and has the process to itself.
        if not deployment.id:
            server.users -= 1


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """Let the block's requests fail during an outage, since training must not stand still for them."""
    token = _is_dispensable.set(True)
    try:
        yield
    finally:
        _is_dispensable.reset(token)


@functools.cache
def _wrap_prefects_clients() -> None:
    def wrap(client: type, name: str, wrapper: Callable[..., Any]) -> None:
        setattr(client, name, functools.partialmethod(wrapper, getattr(client, name)))

    wrap(PrefectHttpxSyncClient, "_send_with_retry", _with_patient_send)
    wrap(PrefectHttpxAsyncClient, "_send_with_retry", _with_patient_send)
    wrap(PrefectEventsClient, "_reconnect", _reconnect)


def _with_patient_send(
    client: object, method: Callable[..., Any], request: httpx.Request, send: Any, **rest: Any
) -> Any:
    server = _server_at(request.url)
    if server:
        send = functools.partial(_send if isinstance(client, httpx.Client) else _send_async, server, send)
    return method(client, request=request, send=send, **rest)


def _send(server: _Server, send: Callable[..., httpx.Response], *args: Any, **kwargs: Any) -> httpx.Response:
    with server.asking() as is_worth_waiting:
        return retry(lambda: _unless_busy(send(*args, **kwargs)), server.name, is_worth_waiting)


async def _send_async(
    server: _Server, send: Callable[..., Awaitable[httpx.Response]], *args: Any, **kwargs: Any
) -> httpx.Response:
    async def attempt() -> httpx.Response:
        return _unless_busy(await send(*args, **kwargs))

    with server.asking() as is_worth_waiting:
        return await retry_async(attempt, server.name, is_worth_waiting)


async def _reconnect(client: PrefectEventsClient, method: Callable[..., Awaitable[None]]) -> None:
    """Open the websocket by which tasks are recorded. Their events queue up meanwhile."""
    server = _server_at(httpx.URL(client._api_url))
    if not server:
        await method(client)
        return
    with server.asking() as is_worth_waiting:
        await retry_async(lambda: method(client), server.name, is_worth_waiting)


def _server_at(url: httpx.URL) -> _Server | None:
    """The server at this address, or None if its requests are left to Prefect, as those of a user's own flows are."""
    server = _servers.get(url.netloc)
    return server if server and (server.users or server.is_given_up) else None


def _unless_busy(response: httpx.Response) -> httpx.Response:
    if _is_busy(response.status_code):
        message = f"{response.status_code} {response.reason_phrase}"
        raise httpx.HTTPStatusError(message, request=response.request, response=response)
    return response


def _is_busy(status: int) -> bool:
    # S3's conflicts pass with time. Prefect's do not.
    return is_transient_status(status) and status != HTTPStatus.CONFLICT


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError | InvalidStatus):
        return _is_busy(error.response.status_code)
    return isinstance(error, _UNANSWERED)
