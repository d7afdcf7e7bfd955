"""Middleware that repeats a request which Prefect's server refused because it lost a race to write.

SQLite refuses a transaction that reads and then writes, if another wrote between. Prefect then answers 503. Its
client tries again after seconds, and its pages not at all, so the form's Submit would fail on a busy server.
"""

from collections import deque
from contextvars import ContextVar
from typing import Any

import sqlalchemy
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_is_second_try = ContextVar("is_second_try", default=False)


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "before_cursor_execute", retval=True)
def _lock_first(connection: Any, cursor: Any, statement: str, parameters: Any, *_: Any) -> tuple[str, Any]:
    if statement == "BEGIN DEFERRED" and _is_second_try.get():
        statement = "BEGIN IMMEDIATE"
    return statement, parameters


def retrying(app: ASGIApp) -> ASGIApp:
    """Wrap `app` so that a refused request runs once more, this time taking the write lock before it reads."""

    async def with_retry(scope: Scope, receive: Receive, send: Send) -> None:
        received: deque[Message] = deque()
        refused = False

        async def receive_and_keep() -> Message:
            message = await receive()
            received.append(message)
            return message

        async def receive_again() -> Message:
            return received.popleft() if received else await receive()

        async def send_unless_refused(message: Message) -> None:
            nonlocal refused
            if message.get("status") == 503:
                refused = True
            if not refused:
                await send(message)

        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        try:
            await app(dict(scope), receive_and_keep, send_unless_refused)
        except Exception:
            if not refused:
                raise
        if refused:
            token = _is_second_try.set(True)
            try:
                await app(scope, receive_again, send)
            finally:
                _is_second_try.reset(token)

    return with_retry
