"""Telling MLflow's errors apart: outages to wait for, and failures that waiting cannot mend."""

import re
import traceback
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from mlflow import MlflowException
from requests import Response, exceptions

from fedloom.storage.failures import is_transient_status

_UNANSWERED = exceptions.ConnectionError, exceptions.Timeout, exceptions.ChunkedEncodingError, exceptions.RetryError


def is_outage(error: BaseException) -> bool:
    """Whether a request got no answer, or one that says to try again, from MLflow or from a proxy before it."""
    for cause in _causes(error):
        status = _status(cause)
        if status:
            # S3's conflicts pass with time. MLflow's do not.
            return is_transient_status(status) and status != HTTPStatus.CONFLICT
        if isinstance(cause, MlflowException) and cause.error_code == "TEMPORARILY_UNAVAILABLE":
            return True
        if isinstance(cause, exceptions.SSLError):
            # A server that is going down hangs up. Anything else is a certificate or a protocol that will never fit.
            return "EOF" in str(cause)
        if isinstance(cause, _UNANSWERED):
            return True
    return False


def is_refusal(error: BaseException) -> bool:
    """Whether MLflow, or a proxy before it, has turned our login or our address away."""
    return any(_status(cause) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) for cause in _causes(error))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and those that MLflow wrapped in it."""
    yield error
    if isinstance(error, MlflowException):
        # A download fails in a thread, and is reported only as text.
        for cause in [*_raiser(error).get("failed_downloads", {}).values(), error.__context__]:
            if cause is not None:
                yield from _causes(cause)


def _status(error: BaseException) -> int | None:
    """The HTTP status that this error reports, if any."""
    if isinstance(error, exceptions.ProxyError):
        tunnel = re.search(r"Tunnel connection failed: (\d+)", str(error))
        return int(tunnel[1]) if tunnel else None
    # MLflow keeps no status. To it, a gateway's 403 and 502 in JSON are the same internal error.
    answer = _raiser(error).get("response") if isinstance(error, MlflowException) else getattr(error, "response", None)
    return answer.status_code if isinstance(answer, Response) else None


def _raiser(error: BaseException) -> dict[str, Any]:
    """The variables of the function that raised the error."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].f_locals if frames else {}
