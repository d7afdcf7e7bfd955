"""Retrying a call while a server is down."""

import contextlib
import logging
import re
import ssl
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import tenacity

from fedloom.core.environment import amount_from_environment
from fedloom.core.errors import RunError

T = TypeVar("T")
IsOutage = Callable[[BaseException], bool]
log = logging.getLogger(__name__)

_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
"""What versions of OpenSSL call a plain answer to a handshake."""

_awaited: set[str] = set()
_stop: ContextVar[threading.Event] = ContextVar("stop")


def retry(call: Callable[[], T], server: str, is_outage: IsOutage) -> T:
    """Repeat `call` while `server` is down. It may have taken effect already, so a repeat must do no harm."""
    handled = sys.exception()

    def attempt() -> T:
        with _one_attempt(server, handled):
            return call()

    with _waiting_for(server, is_outage) as policy:
        return tenacity.Retrying(**policy)(attempt)


async def retry_async(call: Callable[[], Awaitable[T]], server: str, is_outage: IsOutage) -> T:
    """Do as `retry` does, for a coroutine."""
    handled = sys.exception()

    async def attempt() -> T:
        with _one_attempt(server, handled):
            return await call()

    with _waiting_for(server, is_outage) as policy:
        return await tenacity.AsyncRetrying(**policy)(attempt)


def is_awaited(server: str) -> bool:
    """Whether some call is waiting for this server to return."""
    return server in _awaited


@contextlib.contextmanager
def giving_up_when(stop: threading.Event) -> Iterator[None]:
    """End the block's waits once `stop` is set. It is for threads, which Ctrl-C does not reach."""
    token = _stop.set(stop)
    try:
        yield
    finally:
        _stop.reset(token)


@contextlib.contextmanager
def _one_attempt(server: str, handled: BaseException | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # A call that is made while another error is handled, say to record it, was not caused by it.
        for cause in _causes(error):
            if cause.__context__ is handled:
                cause.__context__ = None
        # Libraries report these as a failure to connect, but waiting cannot fix them.
        problem = tls_problem(error)
        if problem:
            raise RunError(f"{server} {problem}.") from error
        raise


@contextlib.contextmanager
def _waiting_for(server: str, is_outage: IsOutage) -> Iterator[dict[str, Any]]:
    """Give tenacity's settings for one wait, and explain a wait that was in vain."""
    limit_s = retry_timeout_s()
    stop = _stop.get(threading.Event())

    def announce(attempts: tenacity.RetryCallState) -> None:
        error = attempts.outcome.exception() if attempts.outcome else None
        # One failure may be no more than a connection that had gone stale. Of many that wait, only one says so.
        if error and attempts.attempt_number == 2 and not is_awaited(server):
            _awaited.add(server)
            ending.callback(_awaited.discard, server)
            log.warning("%s does not answer (%s). Waiting for it, for up to %g s.", server, root_cause(error), limit_s)

    try:
        with contextlib.ExitStack() as ending:
            yield {
                "retry": tenacity.retry_if_exception(
                    lambda error: not isinstance(error, RunError) and is_outage(error)
                ),
                "wait": tenacity.wait_exponential(multiplier=0.25, max=4),
                "stop": tenacity.stop_after_delay(limit_s) | tenacity.stop_when_event_set(stop),
                "before_sleep": announce,
            }
    except tenacity.RetryError as error:
        last = error.last_attempt.exception() or error
        if stop.is_set():
            raise RunError(f"{server} does not answer ({root_cause(last)}), and the run was stopped.") from last
        raise RunError(
            f"{server} has not answered for {limit_s:g} s ({root_cause(last)}). Start it, or raise FEDLOOM_PATIENCE_S."
        ) from last


def retry_timeout_s() -> float:
    """The seconds for which a server that is down is waited for."""
    return amount_from_environment("FEDLOOM_PATIENCE_S", 3600)


def tls_problem(error: BaseException) -> str | None:
    """What is wrong with a server's TLS, as the rest of a sentence about it, if that is what caused the error."""
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"has a certificate that is not trusted ({root_cause(error)}). To trust its issuer, "
                "give a file of certificates in REQUESTS_CA_BUNDLE"
            )
        if isinstance(cause, ssl.SSLError) and getattr(cause, "reason", None) in _NOT_TLS:
            return "does not speak TLS. Write its address with http://"
    return None


def root_cause(error: BaseException) -> str:
    """The innermost message of a chain of errors, on one line, and without the login of any address in it."""
    messages = [str(cause) for cause in _causes(error) if str(cause)]
    message = messages[-1] if messages else type(error).__name__
    one_line = " ".join(message.split())
    return re.sub(r"://[^/\s]*@", "://", one_line)[:300]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
