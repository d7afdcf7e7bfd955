"""Waiting out the outage of a server."""

import logging
import os
from collections.abc import Callable
from typing import TypeVar

import tenacity

from fedloom.errors import RunError

T = TypeVar("T")
log = logging.getLogger(__name__)


def patiently(call: Callable[[], T], server: str, is_outage: Callable[[BaseException], bool]) -> T:
    """Repeat `call` while `server` is down, for at most FEDLOOM_PATIENCE_S seconds."""
    patience_s = float(os.environ.get("FEDLOOM_PATIENCE_S", 3600))

    def announce(attempts: tenacity.RetryCallState) -> None:
        if attempts.attempt_number == 1:
            log.warning("%s does not answer. Waiting for it, for up to %g s.", server, patience_s)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_outage),
        wait=tenacity.wait_exponential(multiplier=0.25, max=5),
        stop=tenacity.stop_after_delay(patience_s),
        before_sleep=announce,
    )
    try:
        return retrying(call)
    except tenacity.RetryError as error:
        raise RunError(f"{server} has not answered for {patience_s:g} s.") from error.last_attempt.exception()
